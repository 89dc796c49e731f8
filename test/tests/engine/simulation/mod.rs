//! Whole workers on the simulated network, doing random things while it breaks.
//!
//! | Promise | Checked in |
//! |---|---|
//! | Each operation completes exactly once, and its buffer is left alone from then on | `operations` |
//! | An operation fails, and a completed send is lost, only for a cause that allows it | `causes` |
//! | What is received is what was sent, once and in order | `messages`, `streams` |
//! | Fences and flushes order accesses, and those that software carries out need neither | `accesses` |
//! | A notification follows all of its batch, and revoked pages are left alone | `pages` |
//! | Posted work does not wait for a worker that is away, and none of its callbacks runs meanwhile | `absence` |
//! | Nothing hangs, and nothing is left over | `audit` |
//!
//! One seed gives one history. `RUCX_SEEDS=FROM..TO` picks the seeds, and `RUCX_SEEDS=SEED` prints the history
//! of one that fails.

mod absence;
mod accesses;
mod audit;
mod causes;
mod faults;
mod links;
mod listeners;
mod messages;
mod operations;
mod pages;
mod scenario;
mod streams;
mod world;

use std::ops::Range;
use std::panic::catch_unwind;

use scenario::Action;
use world::{Life, World};

const SEEDS: Range<u64> = 0..1500;
const STEPS: usize = 120;
/// A run stops after this many seeds have failed.
const MOST_FAILURES: usize = 10;

/// Runs a seed, and returns its history if that is to be kept.
fn run(seed: u64, keeps_history: bool) -> Option<String> {
    let mut world = World::new(seed, keeps_history);
    for _ in 0..STEPS {
        let action = world.scenario.next_action(&mut world.random);
        let (worker, link) = (world.any_worker(), world.any_link());
        match (action, link) {
            (Action::ConnectSocket, _) => world.connect_socket(worker),
            (Action::Connect, _) | (_, None) => world.connect(worker),
            (Action::Send, Some(link)) => world.send(link),
            (Action::Receive, _) => world.receive(worker),
            (Action::ReadStream, Some(link)) => world.read_stream(link),
            (Action::Access, Some(link)) => world.access_and_tell(link),
            (Action::Pages, Some(link)) => world.move_pages(link),
            (Action::Revoke, _) => _ = world.revoke(),
            (Action::Fence, _) => world.fence(worker),
            (Action::Flush, Some(link)) => world.flush(link),
            (Action::Cancel, _) => world.cancel(),
            (Action::Close, Some(link)) => world.close_in_any_mode(link),
            (Action::Leave, Some(link)) => world.send_and_leave(link),
            (Action::Destroy, _) => world.destroy(worker),
            (Action::Kill, _) => world.kill(worker),
            (Action::Break, Some(link)) => world.break_link(link),
            (Action::Stop, _) => world.stop_or_resume(worker, Life::Stopped),
            (Action::Absence, _) => world.stop_or_resume(worker, Life::Away),
            (Action::LongAbsence, _) => world.stay_away(worker),
            (Action::LongStop, _) => world.stop_for_long(worker),
            (Action::Progress, _) => world.progress(),
            (Action::Audit, _) => world.audit(),
        }
    }
    world.wind_down();
    world.history.take()
}

#[test]
fn random_work_under_faults_keeps_every_promise() {
    let number = |text: &str| text.parse::<u64>().expect("RUCX_SEEDS is SEED or FROM..TO");
    let seeds = std::env::var("RUCX_SEEDS").map_or(SEEDS, |seeds| match seeds.split_once("..") {
        Some((from, to)) => number(from)..number(to),
        None => number(&seeds)..number(&seeds) + 1,
    });
    let is_one = seeds.end == seeds.start + 1;
    let failed = seeds.filter(|&seed| catch_unwind(|| run(seed, is_one)).is_err());
    let failed = failed.inspect(|seed| eprintln!("seed {seed} fails; rerun it with RUCX_SEEDS={seed}"));
    assert_eq!(Vec::from_iter(failed.take(MOST_FAILURES)), [], "these seeds fail");
}

/// A race that a break decides, a peer that sends on a lane on demand and leaves, such a lane that breaks as it is released,
/// and a close that overtakes the word of a race's winner.
#[test]
fn seeds_that_reach_rare_orders_of_wireup_keep_every_promise() {
    [2980, 4994, 8341, 34227].into_iter().for_each(|seed| _ = run(seed, false));
}

#[test]
fn one_seed_gives_one_history_even_through_real_listeners() {
    let histories = |seed| [(); 2].map(|()| run(seed, true).expect("its history"));
    let mut accepts = 0;
    for (seed, [first, second]) in (0..20).map(|seed| (seed, histories(seed))) {
        let difference = first.lines().zip(second.lines()).find(|(first, second)| first != second);
        assert_eq!((difference, first.len()), (None, second.len()), "seed {seed}");
        accepts += first.matches(" accepts ").count();
    }
    assert!(accepts > 0);
}
