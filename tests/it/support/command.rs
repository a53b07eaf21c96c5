//! Runs the `lapin-outbox` command.

use std::process::Stdio;

use tokio::io::AsyncWriteExt;
use tokio::process::{Child, Command};

use super::{TestDb, World};

pub struct Ran {
    pub code: i32,
    pub out: String,
    pub err: String,
}

impl Ran {
    /// The output of a call that must have succeeded.
    #[track_caller]
    pub fn ok(self) -> String {
        assert_eq!(self.code, 0, "{}", self.err);
        self.out
    }

    #[track_caller]
    pub fn fails(&self, code: i32, saying: &str) {
        assert!(self.code == code && self.err.contains(saying), "{}: {}", self.code, self.err);
    }
}

pub fn command(database_url: &str, amqp_url: &str) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_lapin-outbox"));
    command.env("DATABASE_URL", database_url).env("AMQP_URL", amqp_url).env_remove("RUST_LOG");
    command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).kill_on_drop(true);
    command
}

pub async fn finish(mut child: Child, input: &[u8]) -> Ran {
    let mut stdin = child.stdin.take().unwrap();
    // It may refuse the input before it has read it all.
    let feed = async move { drop(stdin.write_all(input).await) };
    let ((), output) = tokio::join!(feed, child.wait_with_output());
    let output = output.unwrap();
    let [out, err] = [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
    Ran { code: output.status.code().unwrap_or(-1), out, err }
}

/// `name` is a signal such as `STOP`.
pub async fn signal(child: &Child, name: &str) {
    let kill = format!("kill -{name} {}", child.id().unwrap());
    assert!(Command::new("sh").args(["-c", &kill]).status().await.unwrap().success());
}

impl<DB: TestDb> World<DB> {
    /// `args` is split at spaces.
    pub async fn cli(&self, args: &str) -> Ran {
        self.cli_with(args, "").await
    }

    /// What a call that must succeed prints with `--json`: one object a line.
    pub async fn cli_json(&self, args: &str) -> Vec<serde_json::Value> {
        let out = self.cli(&format!("{args} --json")).await.ok();
        out.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
    }

    pub async fn cli_with(&self, args: &str, input: impl AsRef<[u8]>) -> Ran {
        let child = command(&self.database_url, &self.url).args(args.split(' ')).spawn();
        finish(child.unwrap(), input.as_ref()).await
    }

    /// A relay in a process of its own.
    pub fn spawn_relay(&self, amqp_url: &str) -> Child {
        command(&self.database_url, amqp_url).arg("relay").spawn().unwrap()
    }

    /// Makes dead letters of messages that are unroutable.
    pub async fn kill(&self, messages: impl IntoIterator<Item = lapin_outbox::Message>) {
        self.enqueue(messages).await;
        assert_eq!(self.cli("relay --until-empty --max-attempts 1").await.code, 3);
    }

    /// `lapin-outbox dashboard` on a free port, and its URL.
    pub async fn dashboard(&self, password: &str) -> (Child, String) {
        let mut command = command(&self.database_url, "");
        command.args(["dashboard", "--listen", "127.0.0.1:0"]).env("DASHBOARD_PASSWORD", password);
        let mut child = command.spawn().unwrap();
        let url = super::announced(child.stdout.take().unwrap(), "is at ").await;
        (child, url)
    }
}
