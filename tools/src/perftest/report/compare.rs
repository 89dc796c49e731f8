//! Sets results beside saved ones of the same name, test, size and number of threads.

use std::path::Path;

use serde_json::Value;
use ucs::Result;

use super::record::{FORMAT, Record, VERSION};
use crate::console::{invalid, refuse};
use crate::perftest::plan::Step;

/// The results in a file that `--json` filled which any of `steps` can be compared with. There is at least one.
pub fn load(path: &Path, steps: &[Step]) -> Result<Vec<Record>> {
    let file = path.display();
    let foreign = |why: String| invalid(format!("{file} is not a result of `ucx_perftest --json`: {why}"));
    let mut saved: Value =
        serde_json::from_str(&ucs::text::read(path)?).map_err(|cause| foreign(cause.to_string()))?;
    match saved["version"].as_u64().filter(|_| saved["format"] == FORMAT) {
        None => return Err(foreign(format!("it lacks \"format\": \"{FORMAT}\" and a version"))),
        Some(version) if version > VERSION.into() => {
            refuse!("{file} has version {version} of the format, and this release reads up to {VERSION}")
        }
        Some(_) => {}
    }
    let mut records: Vec<Record> =
        serde_json::from_value(saved["results"].take()).map_err(|cause| foreign(cause.to_string()))?;
    records.retain(|record| {
        let is_for = |step: &Step| {
            record.identity() == (&step.name(), step.spec.test.name, step.spec.size(), step.spec.threads)
        };
        steps.iter().any(is_for)
    });
    if records.is_empty() {
        refuse!("{file} has no result with the name, test, size and threads of any that this run would give");
    }
    Ok(records)
}

/// Each result's median latency and bandwidth, before and now.
pub fn table(path: &Path, baseline: &[Record], results: &[Record]) -> String {
    let width = results.iter().map(|record| record.name.chars().count()).fold(4, usize::max);
    let mut lines = vec![
        format!("Compared with {}:", path.display()),
        format!(
            "{:width$} {:>10} {:>14} {:>11} {:>8} {:>14} {:>11} {:>8}",
            "test", "bytes", "p50 (us) was", "now", "change", "MiB/s was", "now", "change"
        ),
    ];
    for (position, now) in results.iter().enumerate() {
        // A batch may use a name twice. The second result with it is compared with the second that was saved.
        let is_alike = |record: &&Record| record.identity() == now.identity();
        let earlier = results[..position].iter().filter(is_alike).count();
        let figures =
            baseline.iter().filter(is_alike).nth(earlier).map_or("   not in the file".into(), |was| {
                let latency = change(was.latency_us.p50, now.latency_us.p50, 3);
                let bandwidth = change(was.bandwidth_mib_s, now.bandwidth_mib_s, 2);
                format!("{latency}{bandwidth}{}", differences(was, now))
            });
        lines.push(format!("{:width$} {:>10}{figures}", now.name, now.size));
    }
    lines.join("\n")
}

fn change(was: f64, now: f64, decimals: usize) -> String {
    let percent = if was > 0.0 { format!("{:+.1}%", (now / was - 1.0) * 100.0) } else { "-".into() };
    format!(" {was:14.decimals$} {now:11.decimals$} {percent:>8}")
}

/// What else differs that would explain a change.
fn differences(was: &Record, now: &Record) -> String {
    let notes = [
        (was.transport != now.transport).then(|| format!("was over {}", was.transport)),
        (was.window != now.window).then(|| format!("had a window of {}", was.window)),
        (was.thread_level != now.thread_level).then(|| format!("had -M {}", was.thread_level)),
        (was.verified != now.verified)
            .then(|| format!("was {}verified", if was.verified { "" } else { "not " })),
    ];
    notes.into_iter().flatten().map(|note| format!("  ({note})")).collect()
}
