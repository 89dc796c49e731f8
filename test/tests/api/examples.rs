//! The examples, each of which checks its own results.

#[path = "../../../ucp/examples/hello.rs"]
mod hello;
#[path = "../../../ucp/examples/one_sided.rs"]
mod one_sided;
#[path = "../../../ucp/examples/queue_server.rs"]
mod queue_server;
#[path = "../../../ucp/examples/request_reply.rs"]
mod request_reply;

#[test]
fn hello_runs() {
    hello::main().unwrap();
}

#[test]
fn one_sided_runs() {
    one_sided::main().unwrap();
}

#[test]
fn request_reply_runs() {
    request_reply::main().unwrap();
}

#[test]
fn queue_server_runs() {
    queue_server::main().unwrap();
}
