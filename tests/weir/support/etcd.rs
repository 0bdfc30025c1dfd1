use std::process::Command;

use tempfile::TempDir;

use super::certs::Certs;
use super::eventually;
use super::process::{Process, free_port};
use super::weir::run;

pub struct EtcdMember {
    pub port: u16,
    pub process: Process,
    /// What etcdctl needs in order to reach it.
    pub client_args: Vec<String>,
    _data: TempDir,
}

/// With certificates, clients must use TLS and show one.
pub async fn etcd_cluster(size: usize, certs: Option<&Certs>) -> Vec<EtcdMember> {
    let peers: Vec<_> = (0..size)
        .map(|_| format!("http://127.0.0.1:{}", free_port()))
        .collect();
    let cluster: Vec<_> = peers
        .iter()
        .enumerate()
        .map(|(index, peer)| format!("m{index}={peer}"))
        .collect();
    let file = |flag: &str, name| certs.map(|certs| format!("--{flag}={}", certs.path(name)));
    let start = |(index, peer): (usize, &String)| {
        let (port, data) = (free_port(), TempDir::new().unwrap());
        let url = format!(
            "{}://127.0.0.1:{port}",
            if certs.is_some() { "https" } else { "http" }
        );
        let mut command = Command::new("etcd");
        command.current_dir(&data).args([
            "--name",
            &format!("m{index}"),
            "--initial-cluster",
            &cluster.join(","),
            "--unsafe-no-fsync",
        ]);
        command.args([
            "--listen-client-urls",
            &url,
            "--advertise-client-urls",
            &url,
            "--listen-peer-urls",
            peer,
            "--initial-advertise-peer-urls",
            peer,
        ]);
        command.args(
            [
                file("cert-file", "server.pem"),
                file("key-file", "server.key"),
                file("trusted-ca-file", "ca.pem"),
            ]
            .into_iter()
            .flatten(),
        );
        let client_args = [
            Some(format!("--endpoints={url}")),
            file("cacert", "ca.pem"),
            file("cert", "client.pem"),
            file("key", "client.key"),
        ];
        EtcdMember {
            port,
            process: Process::start(&mut command),
            client_args: client_args.into_iter().flatten().collect(),
            _data: data,
        }
    };
    let members: Vec<_> = peers.iter().enumerate().map(start).collect();
    members[0].ctl(&["endpoint", "health"]).await;
    members
}

impl EtcdMember {
    /// Tries again while there is an election.
    pub async fn ctl(&self, args: &[&str]) -> String {
        let mut outcome = (1, String::new());
        eventually(&format!("etcdctl {args:?} succeeds"), async || {
            outcome = run(Command::new("etcdctl").args(&self.client_args).args(args));
            outcome.0 == 0
        })
        .await;
        outcome.1
    }

    pub async fn put(&self, key: &str, value: &str) {
        self.ctl(&["put", key, value]).await;
    }
}
