//! Endpoints that meet through a listener, which is a real one on loopback.
//!
//! The history must not depend on how long a socket takes. So the network is frozen while a request or its reply is
//! awaited, and a disconnect is delivered before anything else happens.

use std::sync::mpsc;
use std::time::Instant;

use rucx_test::wait::{self, DEADLINE};
use ucs::sys::background::{Wait, Watch};

use super::world::{Life, World};

/// Returns once the background thread has dealt with every socket that was ready when this was called.
fn catch_up_with_sockets() {
    // The first timer may fire in the same round as the sockets, and ahead of them.
    for _ in 0..2 {
        let (sender, fired) = mpsc::channel();
        let _timer =
            Watch::timer(Wait::until(Instant::now()), move || sender.send(()).ok().and(None)).unwrap();
        fired.recv_timeout(DEADLINE).expect("the background thread runs");
    }
}

impl World {
    /// Has `client` connect to the listener of another worker. Either side may use or close its endpoint before the other has heard.
    pub fn connect_socket(&mut self, client: usize) {
        let others = self.workers_that_are(Life::Running).into_iter().filter(|&worker| worker != client);
        let Some(server) = self.random.choice(Vec::from_iter(others)) else { return };
        let worker = &mut self.workers[server];
        let listen = || worker.engine.listen("127.0.0.1:0".parse().unwrap()).unwrap().1;
        let address = *worker.listener.get_or_insert_with(listen);
        let (endpoint, group) = (
            self.workers[client].engine.connect_socket(address, None, 0).unwrap(),
            self.causes.group_for_listener([client, server]),
        );
        let near = self.add_link([client, server], endpoint, group, true);
        self.wait_for_socket(server, |world| world.workers[server].request.is_some());
        self.use_at_once(near);

        let request = self.workers[server].request.take().expect("the request");
        if self.random.usize(..10) == 0 {
            self.note(format_args!("worker {server} rejects link {near}"));
            self.causes.left(group, server, true);
            drop(request);
        } else {
            self.note(format_args!("worker {server} accepts link {near}"));
            let endpoint = self.workers[server].engine.accept(request).unwrap();
            let far = self.add_link([server, client], endpoint, group, true);
            self.pair([near, far]);
            self.connecting.push([near, far]);
            self.use_at_once(far);
        }
        self.wait_for_socket(client, |world| world.has_ended(near) || world.has_lane(near));
    }

    fn use_at_once(&mut self, link: usize) {
        (0..self.random.usize(..3)).for_each(|_| self.send(link));
        if self.random.usize(..4) == 0 {
            self.close_in_any_mode(link);
        }
    }

    fn wait_for_socket(&mut self, worker: usize, is_over: impl Fn(&Self) -> bool) {
        self.network.freeze(true);
        wait::until("a listener's socket", || {
            catch_up_with_sockets();
            self.turn(worker);
            is_over(self)
        });
        // A disconnect may be right behind it.
        catch_up_with_sockets();
        self.turn(worker);
        self.network.freeze(false);
    }

    fn has_lane(&self, link: usize) -> bool {
        let link = &self.links[link];
        self.workers[link.from].engine.endpoint_info(link.endpoint).is_some_and(|info| info.route.is_some())
    }

    fn has_ended(&self, link: usize) -> bool {
        let link = &self.links[link];
        link.has_failed || self.workers[link.from].engine.endpoint_info(link.endpoint).is_none()
    }

    /// Lets the other side hear of each disconnect: by the server once its lane has come, or by
    /// either side as its endpoint ends.
    pub fn deliver_disconnects(&mut self) {
        let is_over =
            |&[near, far]: &[usize; 2]| self.has_lane(far) || self.has_ended(near) || self.has_ended(far);
        if self.connecting.iter().any(is_over) {
            self.connecting = self.connecting.iter().copied().filter(|pair| !is_over(pair)).collect();
            catch_up_with_sockets();
        }
    }
}
