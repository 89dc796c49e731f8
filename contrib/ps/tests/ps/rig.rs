//! Shards in this process, one of which stalls or fails a chosen request.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};
use std::time::Duration;

use rucx_ps::rpc::{ConnectionOptions, Reply, Request, Server, ServerOptions, Service};
use rucx_ps::{Client, Code, Deployment, Error, Op, Result, Store, Table};

use crate::{ANY_PORT, eventually, get, spec};

/// What a shard does to the next request for one operation.
#[derive(Default)]
struct Fault {
    op: AtomicU32,
    /// How many such requests pass first.
    after: AtomicU32,
    stalls: AtomicBool,
    fails: AtomicBool,
}

struct Faulty(Store, Arc<Fault>);

impl Service for Faulty {
    fn handle(&self, request: Request<'_>) -> Result<Reply> {
        let Fault { op, after, stalls, fails } = &*self.1;
        if request.op == op.load(Ordering::SeqCst) && after.fetch_sub(1, Ordering::SeqCst) == 0 {
            eventually(|| !stalls.load(Ordering::SeqCst));
            if fails.load(Ordering::SeqCst) {
                return Err(Error::new(Code::MemoryLimit, "as asked"));
            }
        }
        self.0.handle(request)
    }

    fn forget(&self, session: u64) {
        self.0.forget(session);
    }

    fn gauges(&self) -> Vec<(&'static str, u64)> {
        self.0.gauges()
    }
}

/// Two shards, of which the second has a fault, and enough keys for several requests to each.
pub struct Rig {
    pub client: Client,
    pub table: Table,
    pub deployment: Deployment,
    pub keys: Vec<u64>,
    fault: Arc<Fault>,
    _servers: [Server; 2],
}

impl Rig {
    pub const KEYS: usize = 2000;

    pub fn new(transport: &str) -> Self {
        let context = crate::context(transport);
        let bound = [0, 1].map(|shard| (shard, Server::bind(&context, ANY_PORT.parse().unwrap()).unwrap()));
        let deployment =
            Deployment::new("default", bound.iter().map(|(_, it)| it.address()).collect()).unwrap();
        let faults: [Arc<Fault>; 2] = Default::default();
        let _servers = bound.map(|(shard, bound)| {
            let service =
                Faulty(Store::new(&context, &deployment, shard, 64 << 20).unwrap(), faults[shard].clone());
            bound.serve(deployment.identity(), service, ServerOptions::default()).unwrap()
        });
        let mut options = ConnectionOptions::default();
        (options.shape.capacity, options.timeout) = (4096, Duration::from_secs(3));
        let mut client = Client::connect(&crate::context(transport), &deployment, options).unwrap();
        let table = client.create_table(&spec(1)).unwrap();
        Self {
            client,
            table,
            deployment,
            keys: (0..Self::KEYS as u64).collect(),
            fault: faults[1].clone(),
            _servers,
        }
    }

    pub fn arm(&self, op: Op, after: u32, stalls: bool, fails: bool) {
        self.fault.stalls.store(stalls, Ordering::SeqCst);
        self.fault.fails.store(fails, Ordering::SeqCst);
        self.fault.after.store(after, Ordering::SeqCst);
        self.fault.op.store(op as u32, Ordering::SeqCst);
    }

    /// Waits for the request that it was armed for.
    pub fn await_fault(&self) {
        eventually(|| self.fault.after.load(Ordering::SeqCst) == u32::MAX);
    }

    pub fn release(&self) {
        self.fault.stalls.store(false, Ordering::SeqCst);
    }

    pub fn resume(&mut self) {
        self.release();
        self.client.rejoin(1).unwrap();
    }

    pub fn update(&mut self, amount: f32) -> Result<(), Code> {
        self.client.update(&self.table, &self.keys, &[-amount; Self::KEYS]).map_err(|error| error.code())
    }

    pub fn stage(&mut self) -> Result<(), Code> {
        self.client.stage(&self.table, &self.keys, &[-1.0; Self::KEYS]).map_err(|error| error.code())
    }

    pub fn commit(&mut self) -> Result<(), Code> {
        self.client.commit().map_err(|error| error.code())
    }

    /// The different values that the rows have.
    pub fn values(&mut self) -> Vec<f32> {
        let mut values = get(&mut self.client, &self.table, &self.keys);
        values.sort_by(f32::total_cmp);
        values.dedup();
        values
    }
}
