//! Every way in which people and tools change rule files, against the real binary.

use std::fs::{self, File};
use std::io::Write;
use std::os::unix::fs::symlink;
use std::path::Path;

use nix::sys::signal::Signal;
use tempfile::TempDir;

use crate::support::weir::*;
use crate::support::{eventually, per_hour, rules};

/// Makes a change from a limit of 10 to one of 20 under traffic. No call may fail, the usage must
/// be kept, and the rules must load once.
async fn assert_reloads(weir: &Weir, change: impl FnOnce()) {
    weir.ask("user=ann").await;
    change();
    eventually("the new limit applies", async || {
        weir.limit("user=poll").await == Some(20)
    })
    .await;
    assert_eq!(weir.ask("user=ann").await.statuses[0].limit_remaining, 18);
    weir.until_metric("weir_reloads_total", 1.0).await;
    assert_eq!(weir.metric("weir_reload_errors_total").await, 0.0);
}

fn write_version(folder: &Path, amount: u32) {
    fs::create_dir_all(folder).unwrap();
    fs::write(folder.join("rules.yaml"), per_hour(amount)).unwrap();
}

fn swap_link(link: &Path, target: &str) {
    symlink(target, link.with_file_name(".new")).unwrap();
    fs::rename(link.with_file_name(".new"), link).unwrap();
}

#[tokio::test]
async fn a_write_in_place() {
    let weir = Weir::start(&per_hour(10), &[]).await;
    assert_reloads(&weir, || write_version(&weir.path("config"), 20)).await;
}

#[tokio::test]
async fn a_rename_over_the_file() {
    let weir = Weir::start(&per_hour(10), &["--rules", "config/rules.yaml"]).await;
    write_version(&weir.path("new"), 20);
    assert_reloads(&weir, || {
        fs::rename(weir.path("new/rules.yaml"), weir.path("config/rules.yaml")).unwrap()
    })
    .await;
}

#[tokio::test]
async fn a_config_map_swap() {
    let folder = TempDir::new().unwrap();
    let mount = folder.path().join("config");
    write_version(&mount.join("..2027_01"), 10);
    symlink("..2027_01", mount.join("..data")).unwrap();
    symlink("..data/rules.yaml", mount.join("rules.yaml")).unwrap();
    let weir = Weir::start_in(folder, &[]).await;
    let swap = || {
        write_version(&mount.join("..2027_02"), 20);
        swap_link(&mount.join("..data"), "..2027_02");
        fs::remove_dir_all(mount.join("..2027_01")).unwrap();
    };
    assert_reloads(&weir, swap).await;

    // A second load of that swap would come before this one.
    write_version(&mount.join("..2027_03"), 30);
    swap_link(&mount.join("..data"), "..2027_03");
    eventually("the next swap applies", async || {
        weir.limit("user=poll").await == Some(30)
    })
    .await;
    weir.until_metric("weir_reloads_total", 2.0).await;
}

#[tokio::test]
async fn a_swapped_symlink_root() {
    let folder = TempDir::new().unwrap();
    write_version(&folder.path().join("v1"), 10);
    write_version(&folder.path().join("v2"), 20);
    symlink("v1", folder.path().join("config")).unwrap();
    let weir = Weir::start_in(folder, &[]).await;
    assert_reloads(&weir, || swap_link(&weir.path("config"), "v2")).await;
    write_version(&weir.path("v2"), 30);
    eventually("an edit behind the new link applies", async || {
        weir.limit("user=poll").await == Some(30)
    })
    .await;
}

/// A write through a hard link in another folder sends no event to this one.
#[tokio::test]
async fn a_change_that_sends_no_event() {
    let weir = Weir::start(&per_hour(10), &[]).await;
    fs::hard_link(weir.path("config/rules.yaml"), weir.path("elsewhere")).unwrap();
    assert_reloads(&weir, || {
        fs::write(weir.path("elsewhere"), per_hour(20)).unwrap()
    })
    .await;
}

#[tokio::test]
async fn a_file_added_and_removed() {
    let weir = Weir::start(&per_hour(10), &[]).await;
    fs::write(weir.path("config/.more.yaml.swp"), "junk").unwrap();
    fs::write(
        weir.path("config/more.yml"),
        rules(&["key: user, value: vip, rate_limit: {unit: hour, requests_per_unit: 99}"]),
    )
    .unwrap();
    eventually("the file is added", async || {
        weir.limit("user=vip").await == Some(99)
    })
    .await;
    assert_eq!(weir.limit("user=ann").await, Some(10));
    fs::remove_file(weir.path("config/more.yml")).unwrap();
    eventually("the file is removed", async || {
        weir.limit("user=vip").await == Some(10)
    })
    .await;
}

#[tokio::test]
async fn sighup() {
    let weir = Weir::start(&per_hour(10), &[]).await;
    weir.process.signal(Signal::SIGHUP);
    weir.until_metric("weir_reloads_total", 1.0).await;
    assert_eq!(weir.limit("user=ann").await, Some(10));
}

#[tokio::test]
async fn a_broken_empty_cut_or_missing_file_keeps_the_last_good_rules() {
    let weir = Weir::start(&per_hour(10), &[]).await;
    let file = weir.path("config/rules.yaml");
    let cases = [
        (
            Some(per_hour(20).replace("unit: hour", "unit: huor")),
            "config/rules.yaml:3: unknown unit \"huor\"",
        ),
        (Some(String::new()), "the file is empty"),
        (Some(per_hour(20)[..45].to_owned()), "not valid YAML"),
        (
            Some("domain: api\ndescriptors:\n".to_owned()),
            "looks cut short",
        ),
        (None, "has no .yaml or .yml file"),
    ];
    for (errors, (text, cause)) in (1..).zip(cases) {
        text.map_or_else(|| fs::remove_file(&file), |text| fs::write(&file, text))
            .unwrap();
        weir.until_metric("weir_reload_errors_total", errors.into())
            .await;
        weir.process.until_logged(cause).await;
        assert_eq!(
            (
                weir.limit("user=ann").await,
                weir.metric("weir_rules_stale").await
            ),
            (Some(10), 1.0)
        );
    }
    fs::write(&file, per_hour(20)).unwrap();
    weir.until_metric("weir_rules_stale", 0.0).await;
    eventually("the mended file applies", async || {
        weir.limit("user=ann").await == Some(20)
    })
    .await;
}

#[tokio::test]
#[cfg(target_os = "linux")]
async fn a_valid_first_half_is_not_loaded_while_its_writer_is_at_work() {
    let weir = Weir::start(&per_hour(10), &[]).await;
    let mut file = File::create(weir.path("config/rules.yaml")).unwrap();
    write!(file, "domain: api\ndescriptors:\n- key: user\n  rate_limit:\n    unit: hour\n    requests_per_unit: 2")
        .unwrap();
    // Longer than Weir takes to notice a change. A slow machine can only make this test more lenient.
    tokio::time::sleep(std::time::Duration::from_millis(1500)).await;
    assert_reloads(&weir, move || writeln!(file, "0").unwrap()).await;
}

#[test]
fn bad_rules_or_none_stop_the_start() {
    let folder = TempDir::new().unwrap();
    let start = || run(command().current_dir(&folder));
    let mut outcomes = vec![(start(), "config: cannot read the rules")];
    fs::create_dir(folder.path().join("config")).unwrap();
    outcomes.push((start(), "has no .yaml or .yml file"));
    fs::write(
        folder.path().join("config/a.yaml"),
        "domain: api\ndescriptor: []\n",
    )
    .unwrap();
    outcomes.push((
        start(),
        "config/a.yaml:2: unknown field \"descriptor\": did you mean `descriptors`?",
    ));
    for ((code, output), cause) in outcomes {
        assert!(code == 1 && output.contains(cause), "{output}");
    }
}
