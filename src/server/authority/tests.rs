use rand::rngs::SmallRng;
use rand::{RngExt, SeedableRng};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use super::*;

/// Passes bytes through the mask, cut into pieces of at most `piece`.
async fn masked(input: &[u8], piece: usize) -> Vec<u8> {
    let (mut near, far) = tokio::io::duplex(piece);
    let (mut mask, mut output) = (AuthorityMask::new(far), Vec::new());
    let (_, read) = tokio::join!(
        async move { near.write_all(input).await.unwrap() },
        mask.read_to_end(&mut output)
    );
    read.unwrap();
    output
}

fn frame(kind: u8, flags: u8, stream: u32, payload: &[u8]) -> Vec<u8> {
    [
        &(payload.len() as u32).to_be_bytes()[1..],
        &[kind, flags],
        &stream.to_be_bytes(),
        payload,
    ]
    .concat()
}

fn connection(frames: &[Vec<u8>]) -> Vec<u8> {
    [
        &b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"[..],
        &frame(4, 0, 0, &[]),
        &frames.concat(),
    ]
    .concat()
}

fn literal(text: &[u8], is_huffman: bool) -> Vec<u8> {
    let mut coded = Vec::new();
    if is_huffman {
        httlib_huffman::encode(text, &mut coded).unwrap()
    } else {
        coded.extend(text)
    }
    let flag = u8::from(is_huffman) << 7;
    let length = if coded.len() < 127 {
        vec![flag | coded.len() as u8]
    } else {
        vec![flag | 127, (coded.len() - 127) as u8]
    };
    [length, coded].concat()
}

/// Each request's authority, and its `x-n` header.
async fn as_h2_reads(bytes: Vec<u8>, count: usize) -> Vec<(String, String)> {
    let (mut client, server) = tokio::io::duplex(1 << 20);
    client.write_all(&bytes).await.unwrap();
    let mut connection = h2::server::handshake(server).await.unwrap();
    let mut requests = Vec::new();
    for _ in 0..count {
        let accepted =
            tokio::time::timeout(std::time::Duration::from_secs(30), connection.accept()).await;
        let (request, _) = accepted.unwrap().unwrap().unwrap();
        requests.push((
            request.uri().authority().unwrap().to_string(),
            request.headers()["x-n"].to_str().unwrap().to_owned(),
        ));
    }
    requests
}

#[tokio::test]
async fn any_authority_is_served_and_keeps_its_length() {
    for seed in 0..300 {
        let random = &mut SmallRng::seed_from_u64(seed);
        let alphabet = b"abcdefghijklmnopqrstuvwxyz0123456789..--__ABZ|/ ";
        let mut name = b"outbound|8081||ratelimit".to_vec();
        name.extend(
            (0..random.random_range(0..200))
                .map(|_| alphabet[random.random_range(0..alphabet.len())]),
        );
        let start = match random.random_range(0..3) {
            0 => vec![0x41],
            spelling => [vec![0x40], literal(b":authority", spelling == 1)].concat(),
        };
        // A table size update, POST, http and `/`, then two fields for the table.
        let head = [0x3F, 0xE1, 0x1F, 0x83, 0x86, 0x84];
        let block = [
            &head[..],
            &start,
            &literal(&name, random.random()),
            &[0x40],
            &literal(b"x-n", false),
            &literal(b"a|b", true),
        ]
        .concat();
        let padded = [&[3, 0, 0, 0, 0, 16][..], &block, &[0; 3]].concat();
        let first = if random.random() {
            frame(HEADERS, 5, 1, &block)
        } else {
            frame(HEADERS, 5 | PADDED | PRIORITY, 1, &padded)
        };
        let from_the_table = frame(HEADERS, 5, 3, &[0x83, 0x86, 0x84, 0x80 | 63, 0x80 | 62]);

        let output = masked(
            &connection(&[first, from_the_table]),
            random.random_range(1..400),
        )
        .await;
        for (authority, other) in as_h2_reads(output, 2).await {
            assert_eq!(
                (authority.len(), &*other),
                (name.len(), "a|b"),
                "seed {seed}"
            );
        }
    }
}

#[test]
fn every_symbol_is_counted() {
    let mut coded = Vec::new();
    httlib_huffman::encode(&(0..=255).collect::<Vec<u8>>(), &mut coded).unwrap();
    assert_eq!(count_symbols(&coded), Some(256));
}

#[tokio::test]
async fn garbage_loses_no_byte_and_only_header_blocks_change() {
    for seed in 0..3000 {
        let random = &mut SmallRng::seed_from_u64(seed);
        let mut frames = Vec::new();
        for _ in 0..4 {
            let byte = |random: &mut SmallRng| {
                if random.random() {
                    random.random()
                } else {
                    [0, 1, 0x41, 0x7F, 0x83, 0xFF][random.random_range(0..6)]
                }
            };
            let payload: Vec<u8> = (0..random.random_range(0..40))
                .map(|_| byte(random))
                .collect();
            frames.push(frame(
                random.random_range(0..3),
                random.random(),
                1,
                &payload,
            ));
        }
        let mut input = connection(&frames);
        input.truncate(input.len() - random.random_range(0..9));
        let (whole, cut) = (
            masked(&input, 4096).await,
            masked(&input, random.random_range(1..20)).await,
        );
        assert!(whole.len() == input.len() && whole == cut, "seed {seed}");
        let mut at = PREFACE + FRAME_HEAD;
        for frame in frames {
            let fixed = at..(at
                + if frame[3] == HEADERS {
                    FRAME_HEAD
                } else {
                    frame.len()
                })
            .min(input.len());
            assert_eq!(whole[fixed.clone()], input[fixed], "seed {seed}");
            at += frame.len();
        }
    }
}
