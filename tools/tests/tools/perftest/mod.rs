//! `ucx_perftest`.

mod batches;
mod measurements;
mod output;
mod peers;
mod refusals;

use serde_json::Value;

use crate::run::{Run, items, perftest};

/// A short, verified run against a peer process, with `arguments` added.
fn local(arguments: &str) -> Run {
    perftest(&format!("--local --verify -n 40 {arguments}"))
}

/// The results of a run with `--json`, each of which has to make sense.
#[track_caller]
fn results(run: Run) -> Vec<Value> {
    let json = run.json();
    for result in items(&json["results"]) {
        let number = |pointer: &str| result.pointer(pointer).and_then(Value::as_f64).unwrap();
        let [p50, p99, p99_9, mean] =
            ["p50", "p99", "p99_9", "mean"].map(|key| number(&format!("/latency_us/{key}")));
        assert!(0.0 < p50 && p50 <= p99 && p99 <= p99_9 && mean <= p99_9 * 1.01, "{result}");
        let (rate, bandwidth) = (number("/messages_per_s"), number("/bandwidth_mib_s"));
        assert!((bandwidth * 1048576.0 - rate * number("/size")).abs() <= rate * 1e-3, "{result}");
        assert!(number("/threads") > 1.0 || (rate * mean / 1e6 - 1.0).abs() < 1e-6, "{result}");
    }
    items(&json["results"]).to_vec()
}
