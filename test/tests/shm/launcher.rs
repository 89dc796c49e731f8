//! Who may attach to a process where Yama restricts that: its launcher's descendants.

use std::{fs, process, ptr};

use rstest::rstest;
use rucx_test::{Channel, Child, host, pattern};
use rustix::thread::CapabilitySet;
use ucs::Status;
use ucs::sys::launcher;
use uct::Iface;

use crate::rig::{ShmNode, Way, offer, open, open_with};

/// Starts one process below another for each of `ranks`, in which "" is none, and reports the last one's launcher by
/// how many generations it is above that process.
fn descend((mut ranks, mut line): (Vec<String>, Vec<u32>), parent: &mut Channel) {
    line.insert(0, process::id());
    if ranks.is_empty() {
        return parent.send(&line.iter().position(|&pid| pid == launcher::find()).unwrap());
    }
    let rank = ranks.remove(0);
    let give_rank = |command: &mut process::Command| {
        command.envs(rank.split(' ').filter_map(|setting| setting.split_once('=')));
    };
    parent.send(&Child::spawn_with(give_rank, (ranks, line), descend).recv::<usize>());
}

fn start(ranks: &[&str]) -> (Vec<String>, Vec<u32>) {
    (ranks.iter().map(|&rank| rank.to_owned()).collect(), Vec::new())
}

#[rstest]
#[case::a_plain_parent(&["", ""], 1)]
#[case::mpirun(&["", "PMIX_RANK=1"], 1)]
#[case::two_wrappers(&["", "PMIX_RANK=1", "PMIX_RANK=1", "PMIX_RANK=1"], 3)]
#[case::srun_and_a_wrapper(&["", "SLURM_PROCID=0", "SLURM_PROCID=0"], 2)]
#[case::a_daemon_under_srun(&["", "SLURM_PROCID=1", "SLURM_PROCID=1 PMI_RANK=1"], 1)]
fn the_launcher_is_the_nearest_ancestor_without_this_rank(
    #[case] ranks: &[&str],
    #[case] generations: usize,
) {
    assert_eq!(Child::spawn(start(ranks), descend).recv::<usize>(), generations);
}

#[rstest]
#[case::it_only_adopted_the_process(&[""], 0)]
#[case::it_is_a_containers_mpirun(&["PMIX_RANK=0"], 1)]
fn process_one_is_a_launcher_only_if_it_gives_ranks(#[case] ranks: &[&str], #[case] generations: usize) {
    let mut outside = Child::spawn(start(ranks), |start, parent| {
        // SAFETY: it only changes where this process's children go.
        assert_eq!(unsafe { libc::unshare(libc::CLONE_NEWPID) }, 0);
        let mut first = Child::spawn(start, |start, parent| {
            host::private_folder(c"/proc", 4096);
            // SAFETY: the strings outlive the call, and the mount is this process's own.
            let mounted =
                unsafe { libc::mount(c"none".as_ptr(), c"/proc".as_ptr(), c"proc".as_ptr(), 0, ptr::null()) };
            assert_eq!(mounted, 0);
            descend(start, parent);
        });
        parent.send(&first.recv::<usize>());
    });
    assert_eq!(outside.recv::<usize>(), generations);
}

type Target = (Vec<u8>, u64);

/// Reports whether it could get the offered bytes. Either way, messages still arrive.
fn read((address, offered): Target, parent: &mut Channel) {
    host::give_up(CapabilitySet::SYS_PTRACE);
    let (mut node, ep) = open().join(&address);
    let outcome = node.copy(ep, Way::Get, &mut [0; 8], offered);
    assert!(matches!(outcome, Ok(0) | Err(Status::Unsupported)), "{outcome:?}");
    node.expect(ep, 1, 8);
    parent.send(&outcome.is_ok());
}

/// The guest's kernel has Yama, and its settings are thrown away with it.
#[rstest]
#[case::by_default("SHM_ALLOW_ATTACH", "y", (true, false))]
#[case::nobody("SHM_ALLOW_ATTACH", "n", (false, false))]
#[case::anyone("SHM_ALLOW_ANY_ATTACH", "y", (true, true))]
fn in_the_guest_a_sibling_may_attach_and_a_stranger_may_not(
    #[case] name: &str,
    #[case] value: &str,
    #[case] expected: (bool, bool),
) {
    assert!(fs::exists("/sys/class/net/roce0").unwrap(), "this test runs only in contrib/guest");
    fs::write("/proc/sys/kernel/yama/ptrace_scope", "1").unwrap();
    let mut launcher = Child::spawn((name.to_owned(), value.to_owned()), |setting, parent| {
        let mut owner = Child::spawn(setting, |(name, value), parent| {
            host::give_up(CapabilitySet::SYS_PTRACE);
            let (mut node, mut bytes) = (open_with(&[(&name, &value)], |_| {}), pattern::bytes(0, 8));
            parent.send(&(node.iface.address(), offer(&mut bytes)));
            loop {
                let ep = node.accept();
                node.send(ep, 1, 8);
            }
        });
        let offer: Target = owner.recv();
        parent.send(&offer);
        parent.send(&Child::spawn(offer, read).recv::<bool>());
        parent.recv::<()>();
    });
    let (offer, sibling): (Target, bool) = (launcher.recv(), launcher.recv());
    assert_eq!((sibling, Child::spawn(offer, read).recv()), expected);
}
