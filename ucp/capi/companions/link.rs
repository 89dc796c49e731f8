//! What the companions' build scripts share.

use std::path::PathBuf;
use std::{env, fs};

/// Links the library as `soname`, depending on the `libucp.so.0` beside it for the functions `imports`.
///
/// Cargo cannot link one cdylib to another, so the link is made against a stand-in with the same soname.
pub fn to_libucp(soname: &str, imports: &[&str]) {
    println!("cargo::rerun-if-changed=build.rs");
    let out = PathBuf::from(env::var_os("OUT_DIR").expect("cargo sets OUT_DIR"));
    let (source, library) = (out.join("stand_in.c"), out.join("stand_in.so"));
    let functions: Vec<_> = imports.iter().map(|name| format!("void {name}(void) {{}}\n")).collect();
    fs::write(&source, functions.concat()).expect("OUT_DIR is writable");
    let mut compiler = cc::Build::new().get_compiler().to_command();
    compiler.args(["-shared", "-Wl,-soname,libucp.so.0", "-o"]).arg(&library).arg(&source);
    assert!(compiler.status().expect("a C compiler is installed").success(), "{compiler:?} failed");

    println!("cargo::rustc-cdylib-link-arg={}", library.display());
    println!("cargo::rustc-cdylib-link-arg=-Wl,-soname,{soname},-rpath,$ORIGIN");
}
