//! What was stored with a release opens, whole, in every later one. Add to these; never edit them.

use crate::support::per_user;
use crate::support::rig::*;

/// A limit, the key and value of `user=ann` after hits at 0 and 10 ms, and what they mean at 20 ms.
const COUNTERS_V1: [(&str, &str, &str, u32, u64); 5] = [
    (
        "unit: minute, requests_per_unit: 5",
        "weir1{Ow}ej_rNlsCiSNJ_rOWQsJDw",
        "000c010000000a0c01000000f10c01856800000000000000400a0c9b5cbc03",
        3,
        MINUTE - 20,
    ),
    (
        "algorithm: fixed_window, unit: month, requests_per_unit: 5",
        "weir1{J9}icRTDgGYGbppFAtOwGXqw",
        "f1000180480000000000000040003040fcbc03",
        3,
        31 * DAY - 20,
    ),
    (
        "algorithm: token_bucket, unit: hour, requests_per_unit: 5, penalty: {after: 9, block: 1m}",
        "weir1{Bl}zka-AhyXpY7hPXgjGEVaw",
        "0000000000000000000000000100000000000a0c9b5cbc0307000a0c9b01000000f221015d9a0000008033775b410a0c9b5cbc03",
        3,
        12 * MINUTE - 20,
    ),
    (
        "algorithm: leaky_bucket, unit: hour, requests_per_unit: 5",
        "weir1{K7}ml_Kx26-auOnhVi-0gpGw",
        "f100012c9a0000000040774b41000c9b5cbc03",
        0,
        12 * MINUTE - 20,
    ),
    (
        "algorithm: concurrency, max_in_flight: 5",
        "weir1{K7}4maHNRFs-VtFowBUOUGDg",
        "000c9b5cbc03a0ec041ca9520a0c9b5cbc03fbd5a5a071d20a0c9b5cbc034a6dda6682e0f12401856800000000000000000a0c9b5cbc03",
        2,
        MINUTE - 20,
    ),
];

#[tokio::test]
#[ignore = "needs redis-server"]
async fn counters_in_format_1_are_read() {
    for (limit, key, value, remaining, reset) in COUNTERS_V1 {
        let rig = Rig::new(On::Redis, &per_user(limit)).await;
        redis::cmd("SET").arg(key).arg(hex::decode(value).unwrap()).exec(&mut rig.server().connection()).unwrap();
        let usage = rig.at(20).spend(0, "user=ann").await.statuses[0].usage.clone().unwrap();
        assert_eq!((usage.remaining, usage.reset), (remaining, reset), "{limit}");
    }
}
