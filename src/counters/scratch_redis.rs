//! A redis-server on a virtual clock, for the tests and the fuzz target of the Lua.

use std::os::unix::net::UnixStream;
use std::process::{Child, Command, Stdio};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::time::{Duration, Instant};

use super::redis::{Redis, RedisClient, RedisSettings};
use crate::model::{Clock, Millis};

/// The year 2100, so that Redis's own clock expires nothing.
pub const START: Millis = 4_107_542_400_000;

/// It ends Redis when its input closes, which happens however this process ends.
const SUPERVISOR: &str =
    r#"redis-server --port 0 --save '' --unixsocket "$0" & read -r _; kill $!"#;

pub struct ScratchRedis {
    pub client: RedisClient,
    pub url: String,
    pub time: Arc<AtomicU64>,
    pub clock: Clock,
    pub server: Child,
}

impl ScratchRedis {
    pub async fn start() -> Self {
        let socket = std::env::temp_dir().join(format!("weir-{}.sock", rand::random::<u64>()));
        let mut command = Command::new("sh");
        command.args(["-c", SUPERVISOR]).arg(&socket);
        let server = command.stdin(Stdio::piped()).stdout(Stdio::null()).spawn();
        let started = Instant::now();
        while UnixStream::connect(&socket).is_err() {
            assert!(
                started.elapsed() < Duration::from_secs(60),
                "Redis does not listen"
            );
            tokio::time::sleep(Duration::from_millis(10)).await;
        }

        let time = Arc::new(AtomicU64::new(START));
        let read_time = time.clone();
        let clock = Clock::Injected(Arc::new(move || read_time.load(SeqCst)));
        let url = format!("redis+unix://{}", socket.display());
        let settings = RedisSettings {
            virtual_clock: Some(clock.clone()),
            ..RedisSettings::new(url.parse().unwrap(), Duration::from_secs(30))
        };
        let client = RedisClient::new(Redis::start(settings, clock.clone()).await);
        Self {
            client,
            url,
            time,
            clock,
            server: server.unwrap(),
        }
    }
}
