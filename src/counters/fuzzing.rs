//! The fuzz target for a counter as Redis holds it. The fuzzer cannot see into Lua, so its input
//! is damage to a good value, and not a whole one.

use std::sync::LazyLock;
use std::sync::atomic::Ordering::SeqCst;

use parking_lot::Mutex;
use redis::{Connection, TypedCommands};
use tokio::runtime::{Builder, Runtime};

use super::redis::CheckGroup;
use super::scratch_redis::{START, ScratchRedis};
use crate::model::{
    Action, Algorithm, Charging, Check, CounterKey, Limit, Penalty, Reading, Role, Unit, Unmarked,
};

const ALGORITHMS: [Algorithm; 5] = [
    Algorithm::SlidingWindow,
    Algorithm::FixedWindow,
    Algorithm::TokenBucket { burst: 5 },
    Algorithm::LeakyBucket { max_delay: 500 },
    Algorithm::Concurrency,
];

struct Rig {
    runtime: Runtime,
    redis: ScratchRedis,
    connection: Connection,
}

static RIG: LazyLock<Mutex<Rig>> = LazyLock::new(|| {
    let runtime = Builder::new_current_thread().enable_all().build().unwrap();
    let redis = runtime.block_on(ScratchRedis::start());
    let connection = redis::Client::open(&*redis.url)
        .unwrap()
        .get_connection()
        .unwrap();
    Mutex::new(Rig {
        runtime,
        redis,
        connection,
    })
});

/// Whatever a key holds, the script answers, and shows no more room than the limit has.
pub fn stored_counter(input: &[u8]) {
    let Some((&[kind, calls, action], damage)) = input.split_first_chunk() else {
        return;
    };
    let (rig, limit) = (&mut *RIG.lock(), limit(kind));
    rig.connection.flushall().unwrap();
    rig.redis.time.store(START, SeqCst);
    for lease in 0..=u64::from(calls % 8) {
        rig.ask(limit, spend(&limit, calls >= 128, lease));
    }
    for key in rig.connection.keys("*").unwrap() {
        let mut value: Vec<u8> = redis::cmd("GET")
            .arg(&key)
            .query(&mut rig.connection)
            .unwrap();
        for &[from_end, byte] in damage.as_chunks().0 {
            match value.len().checked_sub(1 + usize::from(from_end)) {
                Some(at) => value[at] = byte,
                None => value.insert(0, byte),
            }
        }
        rig.connection.set(&key, value).unwrap();
    }
    let at = START + 1;
    let action = match (action % 5, limit.algorithm) {
        (0, _) => Action::PEEK,
        (1, Algorithm::Concurrency) => Action::Release { lease: 0 },
        (_, Algorithm::Concurrency) => Action::Occupy { lease: 9 },
        (1, _) => Action::Refund {
            cost: 1,
            at: Some(at),
        },
        (2, _) => Action::Record { cost: 2, at },
        (3, _) => Action::Restore {
            cost: 2,
            at,
            since: START,
        },
        _ => Action::Report {
            cost: 2,
            at,
            weight: 1,
        },
    };
    for action in [action, spend(&limit, false, 10), Action::PEEK] {
        assert!(rig.ask(limit, action).remaining <= limit.capacity().max(limit.amount));
    }
}

fn limit(kind: u8) -> Limit {
    let is_set = |bit: u8| kind >> bit & 1 == 1;
    let algorithm = ALGORITHMS[usize::from(kind & 7) % ALGORITHMS.len()];
    let window = if is_set(3) { Unit::Minute } else { Unit::Month };
    let has_penalty = is_set(4) && algorithm != Algorithm::Concurrency;
    Limit {
        penalty: has_penalty.then_some(Penalty {
            after: 2,
            block: 5000,
        }),
        ..Limit::new(algorithm, if is_set(5) { 5 } else { 1000 }, window.into())
    }
}

fn spend(limit: &Limit, may_be_report: bool, lease: u64) -> Action {
    let charging = if may_be_report && limit.algorithm != Algorithm::Concurrency {
        Charging::Unmarked(Unmarked {
            weight: 1,
            may_be_report,
        })
    } else {
        Charging::IfAdmitted
    };
    Action::Spend {
        cost: 1,
        charging,
        lease,
    }
}

impl Rig {
    fn ask(&self, limit: Limit, action: Action) -> Reading {
        self.redis.time.fetch_add(3, SeqCst);
        let check = Check {
            key: CounterKey([7; 16]),
            limit,
            action,
            role: Role::Enforced,
        };
        self.runtime.block_on(async {
            let mut sent = self.redis.client.send(CheckGroup::new([check].into()));
            sent.replies().await.expect("the script answers")[0].reading
        })
    }
}
