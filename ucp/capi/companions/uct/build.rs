//! Links the library as `libuct.so.0`.

#[path = "../link.rs"]
mod link;

fn main() {
    link::to_libucp("libuct.so.0", &["rucx_query_resources"]);
}
