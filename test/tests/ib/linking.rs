//! Programs start on machines that have no libibverbs.

use std::process::Command;

#[test]
fn a_program_that_uses_verbs_does_not_link_to_libibverbs() {
    let output = Command::new("readelf").arg("-d").arg(std::env::current_exe().unwrap()).output().unwrap();
    let dynamic = String::from_utf8(output.stdout).unwrap();
    assert!(dynamic.contains("libc.so") && !dynamic.contains("libibverbs"), "{dynamic}");
}
