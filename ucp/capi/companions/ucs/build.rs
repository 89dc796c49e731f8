//! Compiles the one variadic function, and links the library as `libucs.so.0`.

fn main() {
    println!("cargo::rerun-if-changed=src/log.c");
    cc::Build::new().file("src/log.c").compile("log");
    println!("cargo::rustc-cdylib-link-arg=-Wl,-soname,libucs.so.0");
}
