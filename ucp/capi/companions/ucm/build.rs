//! Links the library as `libucm.so.0`.

#[path = "../link.rs"]
mod link;

fn main() {
    link::to_libucp("libucm.so.0", &["rucx_memory_unmapped", "rucx_unmappings_are_reported"]);
}
