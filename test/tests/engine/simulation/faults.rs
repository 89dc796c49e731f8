//! What befalls workers and links: destruction, death, stops and breaks.

use super::scenario::PEER_TIMEOUT;
use super::world::{Life, World};

impl World {
    /// Destroys a worker, whose completed sends still arrive. Another takes its place.
    pub fn destroy(&mut self, worker: usize) {
        self.note(format_args!("worker {worker} is destroyed"));
        self.causes.destroyed(worker);
        for link in self.links.iter_mut().filter(|link| link.from == worker) {
            (link.is_open, link.is_forced) = (false, true);
        }
        self.workers[worker].life = Life::Gone;
        self.workers[worker].engine.shut_down();
        self.take_notices(worker);
        assert_eq!(self.pending(|it| it.worker == worker), [], "pending at a worker that has been shut down");
        self.add_worker();
    }

    pub fn kill(&mut self, worker: usize) {
        self.note(format_args!("worker {worker} is killed"));
        self.causes.died(worker);
        self.workers[worker].domains.iter().for_each(|domain| domain.kill());
        self.destroy(worker);
    }

    /// Breaks one of the connections between a link's two workers. Only one on the first device can be an endpoint's
    /// own lane, unless endpoints heal.
    pub fn break_link(&mut self, link: usize) {
        let workers = [self.links[link].from, self.links[link].to];
        let device = self.random.usize(..self.scenario.devices.len());
        if workers[0] == workers[1] {
            return;
        }
        self.note(format_args!("a connection between workers {workers:?} breaks on device {device}"));
        if device == 0 || self.scenario.heals {
            self.causes.lane_broke(workers);
        }
        let [one, other] = workers.map(|worker| &self.workers[worker].domains[device]);
        self.network.break_one_link(one, other);
    }

    pub fn set_life(&mut self, worker: usize, life: Life) {
        self.note(format_args!("worker {worker} is {life:?}"));
        self.workers[worker].life = life;
        self.workers[worker].domains.iter().for_each(|domain| domain.stop(life == Life::Stopped));
    }

    /// Resumes whichever worker is stopped or away, and says whether one was.
    pub fn resume(&mut self) -> bool {
        let paused = [Life::Stopped, Life::Away].map(|life| self.workers_that_are(life)).concat();
        for &worker in &paused {
            self.set_life(worker, Life::Running);
            self.workers[worker].engine.come_back();
            self.take_notices(worker);
        }
        !paused.is_empty()
    }

    /// A stop like this is far shorter than any timeout, and so excuses nothing. Nor does an absence.
    pub fn stop_or_resume(&mut self, worker: usize, life: Life) {
        if !self.resume() {
            self.set_life(worker, life);
        }
    }

    /// Stops a worker for longer than every timeout. Only a transport that probes may take it for dead, and only if
    /// something waits on it; but then it has to, since it cannot tell that the worker will be back.
    pub fn stop_for_long(&mut self, worker: usize) {
        let (probes, is_idle) = (self.scenario.profile().probes, self.random.bool());
        self.resume();
        if is_idle {
            self.audit();
        }
        self.causes.outstays_healing(worker);
        if self.scenario.may_probe() && !is_idle {
            self.causes.died(worker);
        }
        self.set_life(worker, Life::Stopped);
        self.run_for(4 * PEER_TIMEOUT, false);
        let waiting = self
            .pending(|it| it.worker != worker && it.link.is_some_and(|link| self.links[link].to == worker));
        assert!(!probes || waiting.is_empty(), "operations {waiting:?} wait for ever on a silent peer");
        self.resume();
    }
}
