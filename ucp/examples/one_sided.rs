//! A client writes to a server's memory, counts its visit there and reads it back, with no help from the
//! server's program.

use ucp::{AtomicOp, Config, Context, MapOptions, Tag, Worker};

/// The layout of the region.
const VISITS: usize = 0;
const NOTE: usize = 64;

const DONE: Tag = Tag(1);

fn client(context: &Context, server: ucp::Address, key: &[u8]) -> ucp::Result<()> {
    let worker = Worker::new(context)?;
    let endpoint = worker.connect(server)?;
    let key = endpoint.unpack_key(key)?;

    endpoint.put_blocking(&key, NOTE, "was here")?;
    // Whoever sees the new count also sees the note.
    endpoint.fence();
    let earlier = endpoint.fetch_atomic(&key, VISITS, AtomicOp::Add(1u64)).wait()?;

    let mut note = [0; 8];
    endpoint.get_blocking(&key, NOTE, &mut note)?;
    println!("after {earlier} earlier visits, the note is {:?}", String::from_utf8_lossy(&note));

    // Bounds are checked on every transport.
    let refused = endpoint.put_blocking(&key, key.len(), "too far").expect_err("a put past the end");
    println!("{refused}");

    endpoint.send_blocking(DONE, [])
}

/// The server, which starts its client as a thread.
pub fn main() -> ucp::Result<()> {
    let context = Context::builder().config(Config::from_env()?.with("NET_DEVICES", "lo")?).build()?;
    let worker = Worker::new(&context)?;
    let region = context.allocate(4096, MapOptions::new())?;
    let (address, key) = (worker.address()?, region.pack_key()?);
    let client = std::thread::spawn(move || client(&context, address, &key));

    // Where no device and no shared memory does the accesses, the worker does them as it waits.
    worker.receive_blocking(DONE, Vec::new())?;

    let mut note = [0; 8];
    region.read(NOTE, &mut note)?;
    assert_eq!((region.load(VISITS)?, &note), (1, b"was here"));
    client.join().expect("the client does not panic")
}
