//! The futures on other executors, with a driver and without.

use std::time::Duration;

use futures_lite::future::{block_on, zip};
use rucx_test::{Child, usage, wait};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::runtime::{Builder, Runtime};
use tokio::time::{sleep, timeout};

use crate::rig::*;

const LULL: Duration = Duration::from_millis(2);

fn one_thread() -> Runtime {
    Builder::new_current_thread().enable_all().build().unwrap()
}

#[apply(everywhere)]
fn futures_need_no_driver(transport: Transport) {
    let Pair { a, b } = Pair::new(transport);
    let send = a.endpoint.send(TAG, pattern::bytes(1, LONG));
    let (sent, received) = block_on(zip(send, async { b.worker.claim(TAG).await?.into_vec().await }));
    assert!(sent.unwrap() == received.unwrap());
}

#[test]
fn a_future_goes_on_by_itself_when_its_driver_is_dropped() {
    let Pair::<Multi> { a, b } = Pair::with(config(Transport::Shm));
    let (driver, receive) = (b.worker.driver().unwrap(), b.worker.receive(TAG, vec![0; 8]));
    let receiver = std::thread::spawn(|| block_on(receive));
    a.endpoint.send_blocking(TAG, "alone").unwrap();
    wait::keep(10 * LULL, || assert!(!receiver.is_finished(), "it did not rely on the driver"));
    drop(driver);
    wait::until("the receiver", || receiver.is_finished());
    assert_eq!(receiver.join().unwrap().unwrap().bytes(), b"alone");
}

#[apply(everywhere)]
fn tokio_tasks_echo_streams_through_a_listener(transport: Transport) {
    let context = context(config(transport));
    let test = async {
        let [server, client] = [(); 2].map(|()| worker::<Multi>(&context));
        let drivers = [&server, &client].map(|worker| tokio::spawn(worker.driver().unwrap().run()));
        let listener = server.listen(loopback()).unwrap();
        let calls = [1, 2, 3].map(|seed| {
            let mut stream = client.connect_socket(listener.local_address()).unwrap().into_stream();
            tokio::spawn(async move {
                let mut echo = vec![0; LONG];
                sleep(LULL).await;
                stream.write_all(&pattern::bytes(seed, LONG)).await.unwrap();
                stream.read_exact(&mut echo).await.unwrap();
                pattern::check(seed, LONG, &echo);
                stream.shutdown().await.unwrap();
                assert_eq!(stream.write(b"x").await.unwrap_err().kind(), std::io::ErrorKind::BrokenPipe);
            })
        });
        let mut echoes = Vec::new();
        for _ in &calls {
            let (mut from, mut to) = tokio::io::split(listener.accept().await.unwrap().into_stream());
            echoes.push(tokio::spawn(async move { tokio::io::copy(&mut from, &mut to).await }));
        }
        for (call, echo) in calls.into_iter().zip(echoes) {
            call.await.unwrap();
            assert_eq!(echo.await.unwrap().unwrap(), LONG as u64);
        }
        drop((server, client));
        for driver in drivers {
            driver.await.unwrap().unwrap();
        }
    };
    let runtime = Builder::new_multi_thread().worker_threads(2).enable_all().build().unwrap();
    runtime.block_on(async { timeout(wait::DEADLINE, test).await }).unwrap();
}

#[apply(everywhere)]
fn a_sleeping_driver_is_woken_by_peers_and_by_its_own_tasks(transport: Transport) {
    let (Pair { a, b }, tasks) = (Pair::new(transport), tokio::task::LocalSet::new());
    for side in [&a, &b] {
        tasks.spawn_local(side.worker.driver().unwrap().run());
    }
    let test = async {
        for (seed, len) in (0..30).zip(SIZES.into_iter().cycle()) {
            let mut receive = b.worker.receive(TAG, vec![0; len]);
            assert!(timeout(LULL, &mut receive).await.is_err());
            a.endpoint.send(TAG, pattern::bytes(seed, len)).detach().unwrap();
            pattern::check(seed, len, receive.await.unwrap().bytes());
        }
    };
    tasks.block_on(&one_thread(), async { timeout(wait::DEADLINE, test).await }).unwrap();
}

#[test]
fn an_idle_driver_uses_no_cpu() {
    Child::spawn((), |(), _| {
        const IDLE: Duration = Duration::from_millis(500);
        let (Pair { a, b: _b }, before) = (Pair::new(Transport::Shm), usage::cpu_time());
        let waiting = zip(a.worker.driver().unwrap().run(), a.worker.receive(TAG, Vec::new()));
        assert!(one_thread().block_on(async { timeout(IDLE, waiting).await }).is_err());
        let used = usage::cpu_time() - before;
        assert!(used < IDLE / 4, "{used:?} of CPU time");
    })
    .join();
}
