//! Gives the library the driver's name, by which a process that has loaded it finds it again.

fn main() {
    println!("cargo::rustc-cdylib-link-arg=-Wl,-soname,libcuda.so.1");
}
