//! Streams, through the endpoint's own calls and through each family of traits.

use std::io::{ErrorKind, Read, Write};

use futures_lite::future::{poll_once, zip};

use crate::rig::*;

#[apply(everywhere)]
fn bytes_come_as_they_are_asked_for_and_then_the_end(transport: Transport) {
    let Pair { a, b } = Pair::new(transport);
    let workers = [&a.worker, &b.worker];
    a.endpoint.stream_send("abc").detach().unwrap();
    a.endpoint.stream_send("defg").detach().unwrap();
    run(&workers, a.endpoint.close()).unwrap();
    assert_eq!(run(&workers, b.endpoint.stream_receive_exact(vec![0; 5])).unwrap().bytes(), b"abcde");
    let cut_short = run(&workers, b.endpoint.stream_receive_exact(vec![0; 5])).unwrap_err();
    assert_eq!(
        (cut_short.status(), &cut_short.buffer[..cut_short.len]),
        (Status::ConnectionReset, &b"fg"[..])
    );
    assert_eq!(run(&workers, b.endpoint.stream_receive(vec![0; 5])).unwrap().len, 0);
}

#[apply(everywhere)]
fn a_stream_that_is_dropped_delivers_what_was_written(transport: Transport) {
    use futures_lite::{AsyncReadExt, AsyncWriteExt};

    let Pair::<Single> { a, b } = Pair::with(config(transport).with("UNEXPECTED_BUDGET", "16k").unwrap());
    let (mut writer, mut reader, mut read) = (a.endpoint.into_stream(), b.endpoint.into_stream(), Vec::new());
    let workers = [&a.worker, &b.worker];
    // A read that is given up loses nothing, even if it had room for more than the next one.
    assert!(run(&workers, poll_once(AsyncReadExt::read(&mut reader, &mut [0; 50_000]))).is_none());
    let write = async move { AsyncWriteExt::write_all(&mut writer, &pattern::bytes(1, LONG)).await };
    let (written, count) = run(&workers, zip(write, AsyncReadExt::read_to_end(&mut reader, &mut read)));
    assert_eq!((written.unwrap(), count.unwrap()), ((), LONG));
    pattern::check(1, LONG, &read);
}

#[apply(everywhere)]
fn the_blocking_traits_read_to_the_peers_close(transport: Transport) {
    let Pair::<Serialized> { a, b } = Pair::with(config(transport));
    let reader = std::thread::spawn(move || {
        let mut read = Vec::new();
        b.endpoint.into_stream().read_to_end(&mut read).map(|_| read)
    });
    a.endpoint.into_stream().write_all(&pattern::bytes(2, LONG)).unwrap();
    rucx_test::wait::until("the reader", || a.worker.progress() == 0 && reader.is_finished());
    pattern::check(2, LONG, &reader.join().unwrap().unwrap());
}

#[apply(everywhere)]
fn a_broken_connection_is_no_end_of_file(transport: Transport) {
    let Pair { a, b } = Pair::new(transport);
    run(&[&a.worker, &b.worker], a.endpoint.abort()).unwrap();
    let mut stream = b.endpoint.into_stream();
    let read = run(&[&a.worker, &b.worker], futures_lite::AsyncReadExt::read(&mut stream, &mut [0; 8]));
    assert_eq!(read.unwrap_err().kind(), ErrorKind::ConnectionReset);
}

#[apply(everywhere)]
fn a_stream_that_is_shut_for_writing_reads_its_answer(transport: Transport) {
    use tokio::io::{AsyncReadExt, AsyncWriteExt};

    let Pair::<Single> { a, b } = Pair::with(config(transport).with("UNEXPECTED_BUDGET", "16k").unwrap());
    let (mut client, mut server) = (a.endpoint.into_stream(), b.endpoint.into_stream());
    let (mut question, mut answer) = (Vec::new(), Vec::new());
    let ask = async {
        AsyncWriteExt::write_all(&mut client, &pattern::bytes(1, LONG)).await?;
        client.shutdown().await?;
        assert_eq!(
            AsyncWriteExt::write(&mut client, b"more").await.unwrap_err().kind(),
            ErrorKind::BrokenPipe
        );
        assert!(client.endpoint().stream_send("more").await.is_err());
        AsyncReadExt::read_to_end(&mut client, &mut answer).await
    };
    let reply = async {
        AsyncReadExt::read_to_end(&mut server, &mut question).await?;
        AsyncWriteExt::write_all(&mut server, &pattern::bytes(2, LONG)).await?;
        server.shutdown().await
    };
    let (asked, replied) = run(&[&a.worker, &b.worker], zip(ask, reply));
    asked.and(replied).unwrap();
    pattern::check(1, LONG, &question);
    pattern::check(2, LONG, &answer);
}

#[apply(everywhere)]
fn an_answer_that_is_cut_off_after_a_shutdown_is_no_end_of_file(transport: Transport) {
    let Pair { a, b } = Pair::new(transport);
    let workers = [&a.worker, &b.worker];
    run(&workers, a.endpoint.stream_shutdown()).unwrap();
    assert_eq!(run(&workers, b.endpoint.stream_receive(vec![0; 8])).unwrap().len, 0);
    run(&workers, b.endpoint.stream_send("half")).unwrap();
    assert_eq!(run(&workers, a.endpoint.stream_receive_exact(vec![0; 4])).unwrap().bytes(), b"half");
    run(&workers, b.endpoint.abort()).unwrap();
    assert!(run(&workers, a.endpoint.stream_receive(vec![0; 8])).is_err());
}

#[apply(everywhere)]
fn a_send_that_fails_part_of_the_way_cuts_the_stream_off(transport: Transport) {
    struct Faltering;

    impl Pack for Faltering {
        fn packed_len(&self) -> usize {
            8
        }

        fn pack(&mut self, offset: usize, _: &mut [u8]) -> Result<usize, Status> {
            if offset == 0 { Ok(3) } else { Err(Status::Rejected) }
        }
    }

    let Pair { a, b } = Pair::new(transport);
    let workers = [&a.worker, &b.worker];
    assert!(run(&workers, a.endpoint.stream_send(Packed::new(Faltering))).is_err());
    assert!(run(&workers, a.endpoint.stream_send("after the gap")).is_err());
    run(&workers, a.endpoint.close()).unwrap();
    assert_eq!(run(&workers, b.endpoint.stream_receive(vec![0; 99])).unwrap().len, 3);
    assert_eq!(run(&workers, b.endpoint.stream_receive(vec![0; 99])).unwrap_err().status(), Status::Rejected);
}
