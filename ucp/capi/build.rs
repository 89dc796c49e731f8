//! Compiles the variadic functions, and links the library as `libucp.so.0`.

fn main() {
    println!("cargo::rerun-if-changed=src/log.c");
    cc::Build::new().file("src/log.c").compile("log");
    println!("cargo::rustc-cdylib-link-arg=-Wl,-soname,libucp.so.0");
    // The background thread may outlive a client's `dlclose`, so the code must too.
    println!("cargo::rustc-cdylib-link-arg=-Wl,-z,nodelete");
    // One exported call that uses another reaches ours, whatever else the process has loaded.
    println!("cargo::rustc-cdylib-link-arg=-Wl,-Bsymbolic-functions");
}
