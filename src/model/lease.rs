use super::secret::Signature;
use super::{CounterKey, Descriptor, Entry, Millis, Reservation, Secret, StreamEnd, Window, token};

/// What one admitted call holds until its stream ends: slots in concurrency limits, and charges
/// that are yet to be settled. Its token has all of it, so any replica can take it back.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Lease {
    pub id: u64,
    pub slots: Vec<(CounterKey, Window)>,
    pub reservations: Vec<Reservation>,
    /// On the granting replica's clock. Only a token with reservations has it.
    pub granted_at: Millis,
    /// A store cannot tell a counter's kind or window, so a made-up lease could damage any.
    pub signature: Option<Signature>,
}

const REPLICAS: u64 = 1 << 12;
/// Over an hour.
const TIMES: u64 = 1 << 22;
const SERIALS: u64 = 1 << 14;

impl Lease {
    /// The name of the token in dynamic metadata, and the key of the descriptor that returns it.
    pub const NAME: &str = "lease";

    /// 48 bits, which Lua's numbers hold exactly: the low bits of the replica's id, of the time,
    /// and of a number that tells apart the leases of one millisecond.
    pub fn new_id(replica: u64, now: Millis, serial: u64) -> u64 {
        ((replica % REPLICAS) * TIMES + now % TIMES) * SERIALS + serial % SERIALS
    }

    pub fn is_from(id: u64, replica: u64) -> bool {
        id / SERIALS / TIMES == replica % REPLICAS
    }

    /// The time since it was granted. `None` if that is past the `longest` that it could be.
    pub fn age(id: u64, longest: Window, now: Millis) -> Option<Millis> {
        let age = now.wrapping_sub(id / SERIALS) % TIMES;
        (age <= longest.millis()).then_some(age)
    }

    pub fn sign(&mut self, secret: &Secret) {
        self.signature = Some(secret.sign(&token::contents(self)));
    }

    pub fn is_signed_with(&self, secret: &Secret) -> bool {
        let signature = self.signature.as_ref();
        signature.is_some_and(|signature| secret.has_signed(&token::contents(self), signature))
    }

    pub fn token(&self) -> String {
        token::write(self)
    }

    /// The one that gives it back, with no word of how the stream ended.
    pub fn descriptor(&self) -> Descriptor {
        let entry = Entry {
            key: Self::NAME.into(),
            value: self.token().into(),
        };
        Descriptor {
            entries: vec![entry],
            ..Descriptor::default()
        }
    }

    /// The lease that a descriptor gives back, if it is `lease=TOKEN[,cost=N][,status=CODE]`.
    pub fn returned_by(descriptor: &Descriptor) -> Option<(Self, StreamEnd)> {
        let (first, others) = descriptor.entries.split_first()?;
        if first.key != Self::NAME {
            return None;
        }
        let mut end = StreamEnd::default();
        for Entry { key, value } in others {
            let number = StreamEnd::read_number(value);
            match &key[..] {
                b"cost" => end.cost = number,
                b"status" => end.status = number.and_then(|status| status.try_into().ok()),
                _ => return None,
            }
        }
        Some((token::read(&first.value)?, end))
    }
}
