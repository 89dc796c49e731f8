//! Both programs on the double of the CUDA driver, and with no driver or no GPU.

use rstest::rstest;
use rucx_test::{assert_says, cuda};

use crate::run::{Folder, Run, info, items, perftest};

fn with_driver(run: Run) -> Run {
    run.env("LD_LIBRARY_PATH", cuda::install_double(env!("CARGO_TARGET_TMPDIR")))
}

#[rstest]
fn each_test_verifies_its_bytes_in_each_pair_of_memory_types(
    #[values("sm,cuda", "tcp,cuda_copy")] tls: &str,
) {
    let tests = [
        "tag_lat",
        "tag_bw -D iov,iov -s 9,70000",
        "stream_bw",
        "ucp_am_lat",
        "ucp_put_lat",
        "ucp_put_bw",
        "ucp_get",
    ];
    let types = ["cuda", "cuda-managed", "host,cuda", "cuda,host"];
    let lines =
        tests.iter().flat_map(|test| types.map(|types| format!("'{test} {types}' -t {test} -m {types}\n")));
    let lines = Vec::from_iter(lines.chain(["fadd -t ucp_fadd -s 8 -m cuda,cuda-managed\n".into()]));
    let folder = Folder::new().with("tests", lines.concat());
    let run = perftest("--local --verify --json -n 4 -s 600000 -b tests").within(&folder);
    let json = with_driver(run).env("UCX_TLS", tls).json();
    let results = items(&json["results"]);
    assert!(
        results.len() == lines.len() && results.iter().all(|result| result["verified"] == true),
        "{json}"
    );
    assert_eq!(results[2]["memory"], serde_json::json!(["host", "cuda"]));
    assert_eq!(results[0]["protocol"], if tls == "sm,cuda" { "cuda ipc" } else { "rendezvous copy" });
}

#[test]
fn the_gpus_are_listed() {
    assert_says(
        &with_driver(info("-d")).text(),
        &["Transport: cuda_copy", "Transport: cuda_ipc", "model: Test double"],
    );
    let json = with_driver(info("-d -m 1m,cuda --json")).json();
    assert_eq!(items(&json["devices"]["cuda"][0]["gpus"]).len(), 2);
    assert_eq!(json["memory"]["memory_type"], "cuda");
}

#[rstest]
#[case("UCX_TLS", "self,cuda", "CUDA 12.9; GPUs: 2")]
#[case("UCX_TLS", "self", "GPU buffers are refused")]
#[case("UCX_TLS", "self,cuda_copy", "staged even within this host")]
#[case("CUDA_VISIBLE_DEVICES", "", "finds no GPU")]
#[case("CUDA_DOUBLE_FAIL", "cuInit=803", "CUDA_ERROR_SYSTEM_DRIVER_MISMATCH")]
fn the_doctor_says_what_is_missing(#[case] name: &str, #[case] value: &str, #[case] finding: &str) {
    assert_says(
        &with_driver(info("--doctor")).env("UCX_TLS", "self,cuda").env(name, value).text(),
        &[finding],
    );
}

#[test]
fn with_no_driver_or_no_gpu_the_error_names_that_cause() {
    // The linker gives up at a file of that name that is no library, so this holds on a host with a GPU too.
    let folder = Folder::new().with("libcuda.so.1", "");
    let test = || perftest("-l -t tag_lat -m cuda");
    test().env("LD_LIBRARY_PATH", folder.path()).fails_with("the CUDA driver is not installed");
    with_driver(test()).env("CUDA_VISIBLE_DEVICES", "").fails_with("finds no GPU");
    assert!(!info("-d").env("LD_LIBRARY_PATH", folder.path()).text().contains("cuda"));
}
