//! Two hosts, each of which is a network namespace with an `/etc/hosts` as Debian writes it.

use std::process::Command;

use rstest::rstest;
use rucx_ps::rpc::{ConnectionOptions, Liveness, Secret, Server, ServerOptions};
use rucx_ps::{Client, Code, Coordinator, Deployment, LocalShard};
use rucx_test::assert_says;
use rucx_test::netns::Namespace;
use ucp::{Config, Context};

use crate::{Scratch, complaint_of, eventually, get, output_of, spec};

const MAP: &str = "node1:7000,node2:7000";
const SECRET: &str = "correct horse battery staple\n";

struct Host {
    network: Namespace,
    names: Scratch,
    secret: Scratch,
}

impl Host {
    fn pair() -> [Self; 2] {
        let mut names = ["127.0.1.1 node1\n10.1.0.2 node2", "10.1.0.1 node1\n127.0.1.1 node2"].into_iter();
        Namespace::linked().map(|network| {
            let names = Scratch::new(format!("127.0.0.1 localhost\n{}\n", names.next().unwrap()));
            Self { network, names, secret: Scratch::new(SECRET) }
        })
    }

    fn ucx_ps(&self, arguments: &str) -> Command {
        let mut command = Command::new("unshare");
        command
            .args(["--mount", "sh", "-c", r#"mount --bind "$0" /etc/hosts && exec "$@""#])
            .arg(&self.names.0);
        command.arg(env!("CARGO_BIN_EXE_ucx_ps")).args(arguments.split_whitespace());
        command.env("UCX_TLS", "tcp").env("UCX_NET_DEVICES", "veth0").env(Secret::VARIABLE, &self.secret.0);
        self.network.confine(&mut command);
        command
    }

    fn without_secret(&self, arguments: &str) -> Command {
        let mut command = self.ucx_ps(arguments);
        command.env_remove(Secret::VARIABLE);
        command
    }

    fn run(&self, body: impl FnOnce(&Context) + Send) {
        let config = Config::default().with("TLS", "tcp").unwrap().with("NET_DEVICES", "veth0").unwrap();
        self.network.run(move || body(&Context::builder().config(config).build().unwrap()));
    }
}

#[rstest]
#[case::by_the_map(["", ""])]
#[case::everywhere(["--listen 0.0.0.0:7000"; 2])]
#[case::at_one_address(["--listen 10.1.0.1:7000", "--listen 10.1.0.2:7000"])]
fn the_manuals_deployment_is_reached_from_every_host(#[case] listen: [&str; 2]) {
    let hosts = Host::pair();
    let members = format!("--shards {MAP} --coordinator node1:7100");
    let _coordinator =
        LocalShard::spawn(hosts[0].ucx_ps(&format!("coordinate --shards {MAP} --listen node1:7100")))
            .unwrap();
    let serve =
        |shard: usize| hosts[shard].ucx_ps(&format!("serve {members} --shard {shard} {}", listen[shard]));
    let _shards = [0, 1].map(|shard| LocalShard::spawn(serve(shard)).unwrap());
    for host in &hosts {
        let stats =
            || String::from_utf8(host.ucx_ps(&format!("stats {members}")).output().unwrap().stdout).unwrap();
        eventually(|| stats().matches("Ready, Alive").count() == 2);
        output_of(&mut host.ucx_ps(&format!("stats {members}")));
        assert_says(
            &complaint_of(&mut host.without_secret(&format!("stats {members}"))),
            &["secret is missing"],
        );
        let swapped = complaint_of(&mut host.ucx_ps("stats --shards node2:7000,node1:7000"));
        assert!(swapped.contains("shard map mismatch") && !swapped.contains("requests"), "{swapped}");
    }
    let misplaced = format!("serve {members} --shard 1 --listen 0.0.0.0:7001");
    assert_says(&complaint_of(&mut hosts[0].ucx_ps(&misplaced)), &["running already at 10.1.0.2:7000"]);

    // Programs that resolved the names themselves, on node1 and on a third host.
    for first in ["127.0.1.1:7000", "10.1.0.1:7000"] {
        hosts[0].run(|context| {
            let addresses = [first, "10.1.0.2:7000"].map(|address| address.parse().unwrap());
            let mut options = ConnectionOptions::default();
            options.secret = Some(Secret::new(SECRET).unwrap());
            let mut client =
                Client::connect(context, &Deployment::new("default", addresses.into()).unwrap(), options)
                    .unwrap();
            let table = client.create_table(&spec(1)).unwrap();
            client.put(&table, &[1, 2, 3, 4], &[5.0; 4]).unwrap();
            assert_eq!(get(&mut client, &table, &[1, 2, 3, 4]), [5.0; 4]);
        });
    }
}

#[test]
fn without_a_secret_no_server_listens_beyond_loopback() {
    let [host, _other] = Host::pair();
    for arguments in [
        format!("serve --shards {MAP}"),
        format!("serve --shards {MAP} --listen [::]:7000"),
        "serve --shards 10.1.0.1:7000".into(),
        format!("coordinate --shards {MAP} --listen node1:7100"),
    ] {
        assert_says(
            &complaint_of(&mut host.without_secret(&arguments)),
            &["needs a shared secret", "--secret-file"],
        );
    }
    host.run(|context| {
        let bound = Server::bind(context, "10.1.0.1:7100".parse().unwrap()).unwrap();
        let deployment = Deployment::new("default", vec![bound.address()]).unwrap();
        let service = Coordinator::new(&deployment, Liveness::default());
        let refusal = bound.serve(deployment.identity(), service, ServerOptions::default()).unwrap_err();
        assert_eq!(refusal.code(), Code::Invalid);
    });

    let log = Scratch::new("");
    let local = LocalShard::spawn(log.catch(host.without_secret("serve --shards node1:7000"))).unwrap();
    assert!(local.address().ip().is_loopback());
    assert_says(&log.text(), &["listens only at 127.0.1.1:7000"]);
    let by_choice = LocalShard::spawn(host.ucx_ps("serve --shards localhost:7001")).unwrap();
    assert!(by_choice.address().ip().is_loopback());
}
