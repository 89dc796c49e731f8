//! A command line that cannot be run gets one line that says why.

use rstest::rstest;

use crate::run::perftest;

#[rstest]
#[case("", "no test was chosen")]
#[case("-t tag_late", "invalid value 'tag_late'")]
#[case("-t tag_lat --colour", "unexpected argument '--colour'")]
#[case("-t tag_lat -m rocm", "rucx has host, cuda and cuda-managed memory")]
#[case("-t ucp_add -m cuda", "takes no atomic operations")]
#[case("-t ucp_get -o -m cuda", "may have to be staged")]
#[case("-t tag_lat -a cuda:0", "rucx has no operations that GPU kernels start")]
#[case("-t tag_lat -Y random", "rucx has no operations that GPU kernels start")]
#[case("-t tag_lat -K mlx5_0:1", "rucx has no set-up over MAD")]
#[case("-t tag_lat -G 127.0.0.1", "rucx has no offload daemon")]
#[case("-t tag_lat -T 32:4", "rucx has no GPU kernels")]
#[case("-t tag_lat -M funneled", "invalid value 'funneled'")]
#[case("-t am_lat -x self -M multi", "-M multi is only for protocol-level tests")]
#[case("-t am_lat -x self -A fibre", "thread_spinlock")]
#[case("-t tag_lat -s 8x", "\"8x\" is not a size")]
#[case("-t tag_lat -s 1,024", "a comma separates fragments, not thousands")]
#[case("-t tag_lat -s 8:0", "from 1 to 65536 fragments")]
#[case("-t tag_lat -s 4t", "at most 1 TiB")]
#[case("-t tag_lat -s 1t", "this host has")]
#[case("-t tag_lat -n 99999999999999999", "-n takes up to")]
#[case("-t tag_lat -T 0", "-T takes from 1")]
#[case("-t tag_lat -R 101", "-R takes a percentile")]
#[case("-t tag_lat -c 100000", "-c names CPU 100000")]
#[case("-t tag_lat -s 64,64 -i 32", "the fragments would overlap")]
#[case("-t tag_lat -o", "tag_lat needs both")]
#[case("-t tag_lat --sweep 8", "it takes two sizes")]
#[case("-t tag_lat --plot out.png", "should end in .svg")]
#[case("-t tag_lat --plot nowhere/out.svg", "cannot write nowhere/out.svg")]
#[case("-t tag_lat --json -v", "cannot be used with")]
#[case("-t tag_lat 127.0.0.1", "cannot be used with")]
#[case("-t ucp_fadd -s 16", "-s has to be 4 or 8")]
#[case("-t ucp_put_lat -s 0", "needs at least one byte")]
#[case("-t ucp_am_lat -H 1m", "more than the longest header")]
#[case("-t am_lat", "am_lat needs a transport")]
#[case("-t am_lat -x all", "it takes one transport")]
#[case("-t am_lat -x shm -s 1m", "shm takes at most")]
#[case("-t am_lat -x shm -D zcopy", "shm cannot do am_lat with -D zcopy")]
#[case("-t put_bw -x tcp", "tcp has no put or get of its own")]
#[case("-t fadd -x shm", "shm has no atomic operations of its own")]
#[case("-t am_lat -x rc_verbs -d nothing0:1", "rc_verbs cannot be used on nothing0:1")]
fn a_bad_command_line_is_one_line(#[case] arguments: &str, #[case] complaint: &str) {
    perftest(&format!("-l {arguments}")).fails_with(complaint);
}

#[test]
fn a_bad_setting_names_its_variable() {
    perftest("--local -t tag_lat")
        .env("UCX_RNDV_THRESH", "soon")
        .fails_with("UCX_RNDV_THRESH cannot be \"soon\"");
}

#[test]
fn quiet_leaves_only_the_exit_status() {
    let outcome = perftest("-l -q").finish();
    assert_eq!((outcome.code, outcome.stderr.as_str()), (Some(1), ""));
}
