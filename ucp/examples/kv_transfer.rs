//! A decode process leases pages of its key-value cache to a prefill process, which fills them with one batch.
//!
//! The first prefill process is killed in the middle of a transfer. Its lease is revoked, and the same pages go to the next.

use std::net::{Ipv4Addr, SocketAddr};
use std::ops::Range;
use std::process::{Child, Command};
use std::time::Duration;

use ucp::{
    Access, Batch, Config, Context, Endpoint, Entry, Features, Listener, MapOptions, Operation, Region,
    Segment, Tag, Worker,
};

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

const PAGE: usize = 32 << 10;
const POOL_PAGES: usize = 2048;
const REQUEST_PAGES: usize = 1024;

/// The request's number, and then the key of its lease.
const LEASE: Tag = Tag(1);
/// The notification that follows the pages, with the request's number.
const FILLED: Tag = Tag(2);

/// What the `index`th page of a request holds. Its first word is never 0.
fn content(request: u8, index: usize) -> Vec<u8> {
    let page = (u64::from(request) + 1) << 48 | (index as u64) << 24;
    (0..PAGE as u64 / 8).flat_map(|word| (page | word).to_le_bytes()).collect()
}

/// The pages of a pool that a request has. Each side's are scattered by its own odd `stride`.
fn pages(request: u8, stride: usize) -> impl Iterator<Item = Range<usize>> {
    let start = move |index| (usize::from(request) + index * stride) % POOL_PAGES * PAGE;
    (0..REQUEST_PAGES).map(start).map(|start| start..start + PAGE)
}

fn open() -> Result<(Worker, Region)> {
    let config = Config::from_env()?.with("NET_DEVICES", "lo")?;
    let context = Context::builder().config(config).features(Features::WAKEUP).build()?;
    let worker = Worker::new(&context)?;
    worker.set_timeout(Some(Duration::from_secs(60)));
    // No peer gets a key to all of it.
    let options = MapOptions::new().access(Access::LOCAL_READ | Access::LOCAL_WRITE);
    Ok((worker, context.allocate(POOL_PAGES * PAGE, options)?))
}

fn prefill(decode: SocketAddr) -> Result<()> {
    let (worker, pool) = open()?;
    let endpoint = worker.connect_socket(decode)?;
    loop {
        let message = worker.receive_blocking(LEASE, vec![0; 1024])?;
        let Some((&request, key)) = message.bytes().split_first() else { return Ok(()) };
        let mut segments = Vec::new();
        for (index, page) in pages(request, 7).enumerate() {
            pool.write(page.start, &content(request, index))?;
            // The leased pages follow each other here, wherever they lie in the peer's pool.
            segments.push(Segment { local: page.start, remote: index * PAGE, len: PAGE });
        }
        let batch = Batch::new(&pool, &endpoint.unpack_key(key)?, segments)?;
        endpoint.put_batch(batch.notifying(FILLED, vec![request])).wait()?;
    }
}

fn start_prefill(worker: &Worker, listener: &Listener) -> Result<(Child, Endpoint)> {
    let child = Command::new(std::env::current_exe()?).arg(listener.local_address().to_string()).spawn()?;
    Ok((child, worker.block_on_timeout(Duration::from_secs(60), listener.accept())??))
}

/// Has a request's pages filled, and says whether they were. It calls `on_first_page` as soon as one has come.
fn fetch(
    worker: &Worker,
    pool: &Region,
    prefill: &Endpoint,
    request: u8,
    on_first_page: impl FnOnce(),
) -> Result<bool> {
    let first = pages(request, 13).next().expect("a request has pages").start;
    pool.write(first, &[0; 8])?;
    let lease = prefill.grant_pages(pool.clone(), pages(request, 13), Access::REMOTE_WRITE)?;
    let queue = worker.completion_queue();
    queue.watch_endpoint(0, prefill);
    queue.track(0, worker.receive(FILLED, vec![0]));
    prefill.send_blocking(LEASE, [&[request], lease.key()].concat())?;
    worker.progress_until(|| pool.load(first).is_ok_and(|word| word != 0) || prefill.error().is_some())?;
    on_first_page();

    let mut outcome = [Entry::default()];
    queue.wait(&mut outcome)?;
    // Whatever has become of the peer, the pages are then this process's alone.
    lease.revoke().wait()?;
    if let Some(error) = &outcome[0].error {
        println!("request {request}: {error}");
    }
    Ok(outcome[0].operation == Operation::Receive && outcome[0].error.is_none())
}

fn check(pool: &Region, request: u8) -> Result<()> {
    let mut bytes = vec![0; PAGE];
    for (index, page) in pages(request, 13).enumerate() {
        pool.read(page.start, &mut bytes)?;
        assert!(bytes == content(request, index), "page {index} of request {request} is wrong");
    }
    println!("request {request}: all {} bytes are right", REQUEST_PAGES * PAGE);
    Ok(())
}

fn decode() -> Result<()> {
    let (worker, pool) = open()?;
    let listener = worker.listen((Ipv4Addr::LOCALHOST, 0).into())?;

    let (mut child, prefill) = start_prefill(&worker, &listener)?;
    assert!(fetch(&worker, &pool, &prefill, 0, || {})?);
    check(&pool, 0)?;
    let is_filled = fetch(&worker, &pool, &prefill, 1, || _ = child.kill().and_then(|()| child.wait()))?;
    if is_filled {
        // It was over before the kill.
        check(&pool, 1)?;
    }

    let (mut child, prefill) = start_prefill(&worker, &listener)?;
    assert!(fetch(&worker, &pool, &prefill, 1, || {})?);
    check(&pool, 1)?;
    prefill.send_blocking(LEASE, [])?;
    assert!(child.wait()?.success());
    Ok(())
}

fn main() -> Result<()> {
    std::env::args().nth(1).map_or_else(decode, |decode| prefill(decode.parse()?))
}
