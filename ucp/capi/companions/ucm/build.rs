//! Links the library as `libucm.so.0`, depending on the `libucp.so.0` beside it.
//!
//! Cargo cannot link one cdylib to another, so the link is made against a stand-in with the same soname.

use std::path::PathBuf;
use std::{env, fs};

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    let out = PathBuf::from(env::var_os("OUT_DIR").expect("cargo sets OUT_DIR"));
    let (source, library) = (out.join("stand_in.c"), out.join("stand_in.so"));
    fs::write(&source, "void rucx_memory_unmapped(void) {}\n").expect("OUT_DIR is writable");
    let mut compiler = cc::Build::new().get_compiler().to_command();
    compiler.args(["-shared", "-Wl,-soname,libucp.so.0", "-o"]).arg(&library).arg(&source);
    assert!(compiler.status().expect("a C compiler is installed").success(), "{compiler:?} failed");

    println!("cargo::rustc-cdylib-link-arg={}", library.display());
    println!("cargo::rustc-cdylib-link-arg=-Wl,-soname,libucm.so.0,-rpath,$ORIGIN");
}
