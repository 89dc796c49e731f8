//! Links the library as `libucs.so.0`.

#[path = "../link.rs"]
mod link;

fn main() {
    link::to_libucp(
        "libucs.so.0",
        &["rucx_fatal_error", "rucx_log_dispatch", "rucx_log_pop_handler", "rucx_log_push_handler"],
    );
}
