//! Shows what rucx finds on this host and how it is configured, and checks that it works.

fn main() -> std::process::ExitCode {
    rucx_tools::ucx_info()
}
