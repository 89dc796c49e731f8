//! A server that answers in capitals, and waits for nothing but its completion queue. New clients, their requests and their
//! ends all arrive there.

use std::collections::HashMap;
use std::net::{Ipv4Addr, SocketAddr};

use ucp::{Config, Context, Entry, Features, Operation, Tag, Worker};

const REQUEST: Tag = Tag(1);
const REPLY: Tag = Tag(2);
const LONGEST: usize = 64;

/// Serves until so many clients have come and gone, and returns how many requests it has answered.
fn serve(worker: &Worker, listener: &ucp::Listener, mut expected: usize) -> ucp::Result<usize> {
    let (queue, mut clients, mut answered) = (worker.completion_queue(), HashMap::new(), 0);
    queue.watch_listener(0, listener);
    queue.track(0, worker.receive(REQUEST, vec![0; LONGEST]));

    let mut entries: [Entry; 16] = Default::default();
    while expected > 0 {
        let count = queue.wait(&mut entries)?;
        for entry in &mut entries[..count] {
            if let Some(client) = entry.take_client() {
                let endpoint = client.accept(worker)?;
                queue.watch_endpoint(0, &endpoint);
                clients.insert(endpoint.id(), endpoint);
            } else if let Some(error) = &entry.error {
                println!("{error}");
            }
            if entry.operation == Operation::Failure {
                clients.remove(&entry.endpoint);
                expected -= 1;
            } else if entry.operation == Operation::Receive {
                let room: Vec<u8> = entry.take_buffer().expect("the buffer that was posted");
                if let Some(client) = clients.get(&entry.endpoint).filter(|_| entry.error.is_none()) {
                    queue.track_quietly(0, client.send(REPLY, room[..entry.len].to_ascii_uppercase()));
                    answered += 1;
                }
                queue.track(0, worker.receive(REQUEST, room));
            }
        }
    }
    Ok(answered)
}

fn ask(context: &Context, server: SocketAddr, text: &str) -> ucp::Result<()> {
    let worker = Worker::new(context)?;
    let endpoint = worker.connect_socket(server)?;
    endpoint.send_blocking(REQUEST, text)?;
    let reply = worker.receive_blocking(REPLY, vec![0; LONGEST])?;
    assert_eq!(reply.bytes(), text.to_uppercase().as_bytes());
    println!("{text} -> {}", String::from_utf8_lossy(reply.bytes()));
    Ok(())
}

/// The server, which starts its clients as threads.
pub fn main() -> ucp::Result<()> {
    let config = Config::from_env()?.with("NET_DEVICES", "lo")?;
    let context = &Context::builder().config(config).features(Features::WAKEUP).build()?;
    let worker = Worker::new(context)?;
    let listener = worker.listen((Ipv4Addr::LOCALHOST, 0).into())?;
    let server = listener.local_address();
    std::thread::scope(|scope| {
        let clients = ["one", "two", "three"].map(|text| scope.spawn(move || ask(context, server, text)));
        assert_eq!(serve(&worker, &listener, clients.len())?, clients.len());
        clients.into_iter().try_for_each(|client| client.join().expect("a client does not panic"))
    })
}
