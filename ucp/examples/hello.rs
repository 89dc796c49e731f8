//! One thread sends a tagged message to another.

use ucp::{Config, Context, Tag, Worker};

/// Receives what a second thread sends.
pub fn main() -> ucp::Result<()> {
    let context = Context::builder().config(Config::from_env()?.with("NET_DEVICES", "lo")?).build()?;
    let worker = Worker::new(&context)?;
    let address = worker.address()?;

    let sender = std::thread::spawn(move || {
        let worker = Worker::new(&context)?;
        worker.connect(address)?.send_blocking(Tag(7), "hello")
    });

    let message = worker.receive(Tag(7), vec![0; 64]).wait()?;
    assert_eq!(message.bytes(), b"hello");
    println!("received {} bytes", message.len);
    sender.join().expect("the sender does not panic")
}
