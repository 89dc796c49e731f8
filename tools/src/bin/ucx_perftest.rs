//! Measures latency, bandwidth and message rate between two processes.

fn main() -> std::process::ExitCode {
    rucx_tools::ucx_perftest()
}
