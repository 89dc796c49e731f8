//! What has happened between workers that allows an operation to fail, or a completed send to be lost.
//!
//! A send that has completed is lost only if its endpoint's own lane breaks and does not heal, its sender is killed,
//! or its receiver leaves first. A further rail that breaks excuses nothing, and nor does a sender that leaves.
//!
//! Causes are kept for groups of links. A group is the two ends of one pair where it is known which those are. Two
//! workers lose count once only one of them connects, or a pair ends before they have met on it; all the links that
//! they then make by address are one loose group.

use std::collections::HashMap;

use super::links::Link;

#[derive(Clone, Debug, Default)]
struct Group {
    workers: [usize; 2],
    /// Both workers have seen each other's lanes, or the pair has a number of its own.
    is_paired: bool,
    /// Anything may fail or be lost.
    is_broken: bool,
    /// A lane has broken, and may not have healed yet.
    is_healing: bool,
    /// A worker has dropped an endpoint with no flush, and with it all that it kept for healing.
    is_cut_short: bool,
    /// The workers that no longer receive.
    left: Vec<usize>,
    /// The loose group that it has become part of.
    joined: Option<usize>,
}

pub struct Causes {
    groups: Vec<Group>,
    /// The loose group of two workers, the lower first.
    loose: HashMap<[usize; 2], usize>,
    heals: bool,
    /// Lanes break at a rate, and not by the test's own hand.
    breaks_unseen: bool,
}

fn sorted([one, other]: [usize; 2]) -> [usize; 2] {
    [one.min(other), one.max(other)]
}

impl Causes {
    pub fn new(heals: bool, breaks_unseen: bool) -> Self {
        Self { groups: Vec::new(), loose: HashMap::new(), heals, breaks_unseen }
    }

    fn index(&self, group: usize) -> usize {
        self.groups[group].joined.unwrap_or(group)
    }

    fn of(&self, link: &Link) -> &Group {
        &self.groups[self.index(link.group)]
    }

    fn add(&mut self, workers: [usize; 2], is_paired: bool) -> usize {
        let (is_broken, is_healing) = (self.breaks_unseen && !self.heals, self.breaks_unseen && self.heals);
        self.groups.push(Group {
            workers: sorted(workers),
            is_paired,
            is_broken,
            is_healing,
            ..Group::default()
        });
        self.groups.len() - 1
    }

    /// The group of the two ends of a pair that meets through a listener.
    pub fn group_for_listener(&mut self, workers: [usize; 2]) -> usize {
        self.add(workers, true)
    }

    /// The group of a connect by address, which the peer makes too if it is `mutual`.
    pub fn group_for_connect(&mut self, workers: [usize; 2], mutual: bool) -> usize {
        if let Some(&group) = self.loose.get(&sorted(workers)) {
            return group;
        }
        let group = self.add(workers, false);
        if !mutual || self.groups[group].is_broken {
            self.loosen(group);
        }
        group
    }

    /// Makes a group whose pair may not have formed part of its workers' loose one.
    fn loosen(&mut self, index: usize) {
        let group = self.groups[index].clone();
        if group.is_paired {
            return;
        }
        let loose = *self.loose.entry(group.workers).or_insert(index);
        if loose != index {
            self.groups[index].joined = Some(loose);
            let loose = &mut self.groups[loose];
            loose.is_broken |= group.is_broken;
            loose.is_healing |= group.is_healing;
            loose.is_cut_short |= group.is_cut_short;
            loose.left.extend(group.left);
        }
    }

    fn change(&mut self, index: usize, change: impl FnOnce(&mut Group)) {
        let group = &mut self.groups[index];
        change(group);
        group.is_broken |= group.is_healing && group.is_cut_short;
        if group.is_broken || group.is_cut_short {
            self.loosen(index);
        }
        let loose = self.index(index);
        self.groups[loose].is_broken |= self.groups[loose].is_healing && self.groups[loose].is_cut_short;
    }

    fn change_each(&mut self, concerns: impl Fn([usize; 2]) -> bool, change: impl Fn(&mut Group)) {
        for index in 0..self.groups.len() {
            if self.groups[index].joined.is_none() && concerns(self.groups[index].workers) {
                self.change(index, &change);
            }
        }
    }

    /// Notes a rest of the network, in which the pairs of the groups that have been `used` have met.
    pub fn came_to_rest(&mut self, used: &[usize], past_timeouts: bool) {
        for (index, group) in self.groups.iter_mut().enumerate() {
            let is_loose = group.joined.is_some() || self.loose.get(&group.workers) == Some(&index);
            group.is_paired |= !is_loose && used.contains(&index) && (past_timeouts || !group.is_healing);
            group.is_healing &= self.breaks_unseen || !past_timeouts;
        }
    }

    /// Notes that `worker` takes no more messages in `group`, and whether it dropped its endpoint by force.
    pub fn left(&mut self, group: usize, worker: usize, by_force: bool) {
        self.change(self.index(group), |group| {
            group.left.push(worker);
            group.is_cut_short |= by_force;
        });
    }

    pub fn destroyed(&mut self, worker: usize) {
        self.change_each(
            |workers| workers.contains(&worker),
            |group| {
                group.left.push(worker);
                group.is_cut_short = true;
            },
        );
    }

    /// Notes that peers are right to take `worker` for dead.
    pub fn died(&mut self, worker: usize) {
        self.change_each(|workers| workers.contains(&worker), |group| group.is_broken = true);
    }

    /// Notes that `worker` is away for longer than a lane may take to heal.
    pub fn outstays_healing(&mut self, worker: usize) {
        self.change_each(|workers| workers.contains(&worker), |group| group.is_broken |= group.is_healing);
    }

    /// Notes that the own lane of some endpoint between two workers has broken.
    pub fn lane_broke(&mut self, between: [usize; 2]) {
        let heals = self.heals;
        self.change_each(
            |workers| workers == sorted(between),
            |group| if heals { group.is_healing = true } else { group.is_broken = true },
        );
    }

    /// The other end of `link`, once it is certain which that is.
    pub fn mate(&self, link: &Link) -> Option<usize> {
        link.mate.filter(|_| self.of(link).is_paired)
    }

    /// Whether a completed send on `link` may be lost.
    pub fn may_lose(&self, link: &Link) -> bool {
        self.of(link).is_broken || self.of(link).left.contains(&link.to)
    }

    /// Whether an operation on `link` may fail, and with it the receive of a send that did not complete.
    pub fn may_fail(&self, link: &Link) -> bool {
        self.may_lose(link) || link.is_forced
    }
}
