//! A server on tokio that answers each request in capitals, and three clients that call it by socket address.

use std::net::{Ipv4Addr, SocketAddr};

use ucp::{AmId, Config, Context, Envelope, Features, Inbox, Listener, Multi, Worker};

const REQUEST: AmId = AmId(1);
const REPLY: AmId = AmId(2);

/// A worker whose driver sleeps while there is nothing to do, and ends with it.
fn driven_worker(context: &Context) -> ucp::Result<Worker<Multi>> {
    let worker = Worker::with_mode(context, Multi)?;
    tokio::spawn(worker.driver()?.run());
    Ok(worker)
}

/// Keeps each client's endpoint until the client has gone.
async fn admit(listener: Listener<Multi>) {
    while let Ok(client) = listener.accept().await {
        tokio::spawn(async move { client.failed().await });
    }
}

/// Answers each request in a task of its own.
async fn serve(requests: Inbox<Multi>) {
    while let Ok(request) = requests.next().await {
        let Some(client) = request.reply_endpoint() else { continue };
        tokio::spawn(async move {
            let text = request.into_vec().await?;
            client.send_active(REPLY, text.to_ascii_uppercase()).await?;
            ucp::Result::<()>::Ok(())
        });
    }
}

async fn ask(context: Context, server: SocketAddr, text: &'static str) -> ucp::Result<()> {
    let worker = driven_worker(&context)?;
    let replies = worker.inbox(REPLY)?;
    let endpoint = worker.connect_socket(server)?;

    endpoint.send_active(Envelope::new(REQUEST).with_reply(), text).await?;
    let reply = replies.next().await?.into_vec().await?;
    assert_eq!(reply, text.to_uppercase().as_bytes());
    println!("{text} -> {}", String::from_utf8_lossy(&reply));
    endpoint.close().await
}

/// Starts the server, and waits for its clients.
#[tokio::main(flavor = "current_thread")]
pub async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let config = Config::from_env()?.with("NET_DEVICES", "lo")?;
    let context = Context::builder().config(config).features(Features::WAKEUP).build()?;

    let worker = driven_worker(&context)?;
    let listener = worker.listen((Ipv4Addr::LOCALHOST, 0).into())?;
    let server = listener.local_address();
    tokio::spawn(serve(worker.inbox(REQUEST)?));
    tokio::spawn(admit(listener));

    for client in ["one", "two", "three"].map(|text| tokio::spawn(ask(context.clone(), server, text))) {
        client.await??;
    }
    Ok(())
}
