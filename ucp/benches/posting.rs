//! Checks and puts one batch of scattered pages, for `contrib/bench posting` to count the instructions of.
//!
//! Its arguments are a value of `UCX_TLS`, `allocated` or `mapped`, and the number of pages. The owner is a worker on another
//! thread, which is left out of the count.

use std::sync::atomic::{AtomicBool, Ordering};

use ucp::{Batch, Config, Context, Endpoint, Features, MapOptions, Region, RemoteKey, Segment, Worker};

const PAGE: usize = 4096;

#[inline(never)]
fn check(region: &Region, key: &RemoteKey, segments: Vec<Segment>) -> ucp::Result<Batch> {
    Batch::new(region, key, segments)
}

#[inline(never)]
fn post(endpoint: &Endpoint, batch: Batch) -> ucp::Result<()> {
    Ok(endpoint.put_batch(batch).wait().map(drop)?)
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let arguments = Vec::from_iter(std::env::args().skip(1).filter(|argument| argument != "--bench"));
    let [tls, memory, pages] = &arguments[..] else { return Err("run this by contrib/bench posting".into()) };
    let config = Config::default().with("TLS", tls)?.with("NET_DEVICES", "lo")?;
    let context = Context::builder().config(config).features(Features::WAKEUP).build()?;
    let (pages, options) = (pages.parse::<usize>()?, MapOptions::new());
    let region = || match &**memory {
        "allocated" => context.allocate(pages * PAGE, options),
        _ => context.map(vec![0; pages * PAGE], options),
    };
    let (ours, theirs) = (region()?, region()?);
    ours.write(0, &vec![1; pages * PAGE])?;

    let (owner, is_over) = (Worker::with_mode(&context, ucp::Multi)?, AtomicBool::new(false));
    let worker = Worker::new(&context)?;
    let endpoint = worker.connect(owner.address()?)?;
    let key = endpoint.unpack_key(&theirs.pack_key()?)?;
    let waker = owner.waker()?;
    std::thread::scope(|scope| {
        scope.spawn(|| owner.progress_until(|| is_over.load(Ordering::SeqCst)));
        let segment =
            |page| Segment { local: (pages - 1 - page) * PAGE, remote: page * 7 % pages * PAGE, len: PAGE };
        let connected = endpoint.put_blocking(&key, 0, [0]).and_then(|()| endpoint.flush().wait());
        let posted =
            connected.and_then(|()| post(&endpoint, check(&ours, &key, (0..pages).map(segment).collect())?));
        is_over.store(true, Ordering::SeqCst);
        waker.wake();
        posted
    })?;
    assert_eq!(theirs.load(7 * PAGE)?, u64::from_ne_bytes([1; 8]));
    Ok(())
}
