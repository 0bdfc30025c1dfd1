//! Quotas that customers are billed by.

use weir::{Millis, Resetting};

use crate::support::rig::*;
use crate::support::weir::{Weir, check_rules};
use crate::support::{per_user, rules};

on_both_stores!(
    a_day_follows_its_zone_across_daylight_saving,
    a_month_from_the_31st_starts_on_the_last_day_of_a_short_one,
    a_customers_billing_day_moves_the_period_and_keeps_the_usage,
    a_change_of_plan_keeps_the_months_usage,
    a_quota_counts_exactly_past_32_bits,
    usage_has_the_last_periods_total,
    a_reset_spares_quotas_that_are_not_named,
);

fn fixed(terms: &str) -> String {
    per_user(&format!("name: quota, algorithm: fixed_window, {terms}"))
}

/// From the start, which is 1 March 2100.
fn at(time: &str) -> Millis {
    let time: jiff::Timestamp = format!("2100-{time}Z").parse().unwrap();
    time.as_millisecond() as Millis - START
}

/// For a limit of 1: exactly one call passes between each start and the next.
async fn assert_periods(rig: &Rig, starts: &[&str]) {
    for period in starts.windows(2) {
        let (start, end) = (at(period[0]), at(period[1]));
        assert!(rig.at(start).ask("user=a").await.passed(), "{period:?}");
        assert_eq!(
            rig.ask("user=a").await.retry(),
            Some(end - start),
            "{period:?}"
        );
        assert_eq!(
            rig.at(end - 1).ask("user=a").await.retry(),
            Some(1),
            "{period:?}"
        );
    }
}

async fn a_day_follows_its_zone_across_daylight_saving(on: On) {
    let rig = Rig::new(
        on,
        &fixed("unit: day, requests_per_unit: 1, time_zone: Europe/Berlin"),
    )
    .await;
    assert_periods(
        &rig,
        &["03-26T23:00", "03-27T23:00", "03-28T22:00", "03-29T22:00"],
    )
    .await;
    assert_periods(
        &rig,
        &["10-29T22:00", "10-30T22:00", "10-31T23:00", "11-01T23:00"],
    )
    .await;
}

async fn a_month_from_the_31st_starts_on_the_last_day_of_a_short_one(on: On) {
    let rig = Rig::new(
        on,
        &fixed("unit: month, requests_per_unit: 1, reset_day: 31, time_zone: America/New_York"),
    )
    .await;
    assert_periods(
        &rig,
        &["03-31T04:00", "04-30T04:00", "05-31T04:00", "06-30T04:00"],
    )
    .await;
    assert_periods(&rig, &["10-31T04:00", "11-30T05:00", "12-31T05:00"]).await;
}

async fn a_customers_billing_day_moves_the_period_and_keeps_the_usage(on: On) {
    let rules = fixed("unit: month, requests_per_unit: 5");
    let rig = Rig::new(on, &rules).await;
    assert_eq!(rig.at(at("03-20T00:00")).passing(3, "user=a").await, 3);
    rig.reload(&format!("{rules}overrides: [{{match: user=a, limit: quota, reset_day: 17, time_zone: Europe/Berlin}}]"));
    assert_eq!(rig.passing(9, "user=a").await, 2);
    assert_eq!(
        rig.at(at("04-16T21:59")).ask("user=a").await.retry(),
        Some(MINUTE)
    );
    assert_eq!(rig.at(at("04-16T22:00")).passing(9, "user=a").await, 5);
}

fn plans(free: &str) -> String {
    let plan = |name, terms| {
        format!(
            "key: plan, value: {name}, descriptors: [{{key: account, rate_limit: {{name: monthly, algorithm: fixed_window, {terms}}}}}]"
        )
    };
    rules(&[
        &plan("free", free),
        &plan(
            "pro",
            "unit: month, requests_per_unit: 10, count_by: [account]",
        ),
    ])
}

async fn a_change_of_plan_keeps_the_months_usage(on: On) {
    let rig = Rig::new(
        on,
        &plans("unit: month, requests_per_unit: 4, count_by: [account]"),
    )
    .await;
    assert_eq!(rig.passing(20, "plan=free,account=a").await, 4);
    assert_eq!(rig.passing(20, "plan=pro,account=a").await, 6);
    assert_eq!(rig.passing(20, "plan=pro,account=b").await, 10);
    let usage = rig
        .limiter
        .usage("api", &descriptor("plan=free,account=a"))
        .await
        .unwrap();
    assert_eq!(
        (usage.limits[0].used, usage.limits[0].remaining),
        (Some(10), Some(0))
    );
}

#[test]
fn terms_that_cannot_hold_are_problems() {
    for (rules, message) in [
        (
            plans("unit: day, requests_per_unit: 4, count_by: [account]"),
            "to share its usage",
        ),
        (
            plans("unit: month, requests_per_unit: 4, count_by: [acount]"),
            "no such entry",
        ),
        (
            fixed("unit: month, requests_per_unit: 1, reset_day: 32"),
            "from 1 to 31",
        ),
        (
            fixed("unit: hour, requests_per_unit: 1, time_zone: UTC"),
            "needs the unit day",
        ),
        (
            fixed("unit: day, requests_per_unit: 1000000000000001"),
            "from 0 to 1000000000000000",
        ),
        (
            per_user("unit: day, requests_per_unit: 5000000000"),
            "fixed_window",
        ),
    ] {
        let (code, output) = check_rules(&rules);
        assert!(code == 1 && output.contains(message), "{rules}: {output}");
    }
}

async fn a_quota_counts_exactly_past_32_bits(on: On) {
    const AMOUNT: u64 = 1_000_000_000_000_000;
    let rig = Rig::new(
        on,
        &fixed(&format!("unit: month, requests_per_unit: {AMOUNT}")),
    )
    .await;
    assert_eq!(
        rig.spend(AMOUNT - 7_000_000_001, "user=a").await.left(0),
        7_000_000_001
    );
    assert!(!rig.spend(7_000_000_002, "user=a").await.passed());
    assert_eq!(rig.spend(7_000_000_000, "user=a").await.left(0), 1);
    assert_eq!(rig.passing(3, "user=a").await, 1);
}

#[tokio::test]
async fn envoys_fields_saturate_and_values_have_their_cost_in_metrics() {
    let limit = "algorithm: fixed_window, unit: year, requests_per_unit: 9000000000, cost: 40";
    let weir = Weir::start(
        &rules(&[&format!(
            "key: user, detailed_metric: true, rate_limit: {{{limit}}}"
        )]),
        &[],
    )
    .await;
    let status = &weir.ask("user=ann").await.statuses[0];
    assert_eq!(
        (
            status.current_limit.as_ref().unwrap().requests_per_unit,
            status.limit_remaining
        ),
        (u32::MAX, u32::MAX)
    );
    assert_eq!(weir.metric("weir_detailed_cost_total user=ann").await, 40.0);
}

async fn usage_has_the_last_periods_total(on: On) {
    let rig = Rig::new(on, &fixed("unit: month, requests_per_unit: 9000000000000")).await;
    let totals = async |time| {
        let usage = rig
            .at(at(time))
            .limiter
            .usage("api", &descriptor("user=a"))
            .await
            .unwrap();
        [usage.limits[0].last_period, usage.limits[0].used].map(Option::unwrap)
    };
    rig.spend(5_000_000_007, "user=a").await;
    assert_eq!(totals("03-31T23:59").await, [0, 5_000_000_007]);
    assert_eq!(totals("04-01T00:00").await, [5_000_000_007, 0]);
    rig.spend(3, "user=a").await;
    assert_eq!(totals("04-30T23:59").await, [5_000_000_007, 3]);
    assert_eq!(totals("05-31T23:59").await, [3, 0]);
    assert_eq!(totals("06-01T00:00").await, [0, 0]);
}

async fn a_reset_spares_quotas_that_are_not_named(on: On) {
    let limits = "[{name: rate, unit: hour, requests_per_unit: 9}, {name: daily, unit: day, requests_per_unit: 9}, {name: monthly, algorithm: fixed_window, unit: month, requests_per_unit: 9}]";
    let rig = Rig::new(on, &rules(&[&format!("key: user, rate_limits: {limits}")])).await;
    rig.passing(4, "user=a").await;
    let used_after = async |which| {
        rig.limiter
            .reset("api", &descriptor("user=a"), which)
            .await
            .unwrap();
        let usage = rig
            .limiter
            .usage("api", &descriptor("user=a"))
            .await
            .unwrap();
        usage
            .limits
            .iter()
            .map(|limit| limit.used.unwrap())
            .collect::<Vec<_>>()
    };
    assert_eq!(used_after(Resetting::AllButQuotas).await, [0, 4, 4]);
    rig.ask("user=a").await;
    assert_eq!(
        used_after(Resetting::Named("daily".into())).await,
        [1, 0, 5]
    );
    assert_eq!(used_after(Resetting::All).await, [0, 0, 0]);
}
