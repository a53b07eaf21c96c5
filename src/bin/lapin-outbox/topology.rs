//! `lapin-outbox topology`.

use std::io::{self, Read, Write};
use std::path::Path;
use std::process::ExitCode;

use anyhow::{Context, Result, ensure};
use lapin_outbox::definitions::{Definitions, Finding};
use serde_json::json;

use crate::args::{Target, TopologyCommand};
use crate::output::{Output, printable};

const LARGEST_FILE: u64 = 256 << 20;

pub async fn run(command: &TopologyCommand, target: &Target, out: Output) -> Result<ExitCode> {
    match command {
        TopologyCommand::Apply { file } => apply(&read(file)?, target, out).await,
        TopologyCommand::Check { file, waive } => check(&read(file)?, waive, out.json),
    }
}

fn read(file: &Path) -> Result<Definitions> {
    let (input, _) = crate::input::open(file)?;
    let mut bytes = Vec::new();
    let read = input.take(LARGEST_FILE).read_to_end(&mut bytes);
    let length = read.with_context(|| format!("cannot read {file:?}"))?;
    ensure!((length as u64) < LARGEST_FILE, "{file:?} is over 256 MiB; export one virtual host");
    let text = str::from_utf8(&bytes).ok();
    Ok(Definitions::parse(
        text.with_context(|| format!("{file:?} is not UTF-8; save it as UTF-8"))?,
    )?)
}

async fn apply(definitions: &Definitions, target: &Target, out: Output) -> Result<ExitCode> {
    let broker = crate::open::broker(target)?;
    let vhost = broker.virtual_host().context("the broker has no URL")?;
    let (topology, left_out) = (definitions.topology(vhost)?, definitions.left_out(vhost));
    let listed = left_out.join(", ");
    ensure!(
        !topology.is_empty() || left_out.is_empty(),
        "the file has nothing to declare in the URL's virtual host, {vhost:?}; it has {listed}"
    );
    broker.declare(&topology).await?;
    let json = json!({"declared": topology.to_string(), "vhost": vhost, "not_applied": left_out});
    out.say(format!("declared {topology} in virtual host {vhost:?}"), json)?;
    if !left_out.is_empty() && !out.json {
        let how = "this connection cannot declare those, but `rabbitmqctl import_definitions` can";
        writeln!(io::stdout(), "not applied: {listed}; {how}")?;
    }
    Ok(ExitCode::SUCCESS)
}

/// `RULE:NAME`, and `@VHOST` outside the default one.
fn name_of(finding: &Finding) -> String {
    let vhost =
        finding.vhost.as_ref().filter(|vhost| *vhost != "/").map(|vhost| format!("@{vhost}"));
    format!("{}:{}{}", finding.rule, finding.name, vhost.unwrap_or_default())
}

fn check(definitions: &Definitions, waivers: &[String], json: bool) -> Result<ExitCode> {
    let mut findings = definitions.check()?;
    let names =
        |finding: &Finding| [name_of(finding), finding.rule.to_string(), finding.name.clone()];
    for waiver in
        waivers.iter().filter(|waiver| !findings.iter().any(|one| names(one).contains(waiver)))
    {
        let _ = writeln!(io::stderr(), "warning: no finding is called {waiver:?}");
    }
    findings.retain(|finding| !names(finding).iter().any(|name| waivers.contains(name)));
    let mut out = io::BufWriter::new(io::stdout());
    for finding in &findings {
        let Finding { rule, vhost, name, problem, fix, .. } = finding;
        let (id, rule) = (name_of(finding), rule.to_string());
        let lines = if json {
            let object = json!({"finding": id, "rule": rule, "vhost": vhost, "name": name, "problem": problem, "fix": fix});
            vec![object.to_string()]
        } else {
            vec![format!("{id}: {problem}"), format!("  fix: {fix}")]
        };
        // A closed pipe must not hide the status.
        let _ = lines.iter().try_for_each(|line| writeln!(out, "{}", printable(line)));
    }
    Ok(if findings.is_empty() { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}
