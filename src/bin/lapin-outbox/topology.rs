//! `lapin-outbox topology`.

use std::io::{self, Write};
use std::path::Path;
use std::process::ExitCode;

use anyhow::{Context, Result, ensure};
use lapin_outbox::definitions::{Definitions, Finding};
use lapin_outbox::{Broker, Topology};
use serde_json::json;

use crate::args::{Target, TopologyCommand};
use crate::output::{Output, printable};

/// Holds an export of a million queues.
const LARGEST_FILE_MIB: u64 = 256;

pub async fn run(command: &TopologyCommand, target: &Target, out: Output) -> Result<ExitCode> {
    match command {
        TopologyCommand::Apply { file } => apply(&read(file)?, target, out).await,
        TopologyCommand::Check { file, waive } => check(&read(file)?, waive, out.json),
    }
}

pub fn read(file: &Path) -> Result<Definitions> {
    Ok(Definitions::parse(&crate::input::read_text(file, LARGEST_FILE_MIB)?)?)
}

/// What `definitions` has for the broker's virtual host.
pub fn to_declare(definitions: &Definitions, broker: &Broker) -> Result<Topology> {
    let vhost = broker.virtual_host().context("the broker has no URL")?;
    let (topology, left_out) = (definitions.topology(vhost)?, definitions.left_out(vhost));
    ensure!(
        !topology.is_empty() || left_out.is_empty(),
        "the file has nothing to declare in the URL's virtual host, {vhost:?}; it has {}",
        left_out.join(", ")
    );
    Ok(topology)
}

async fn apply(definitions: &Definitions, target: &Target, out: Output) -> Result<ExitCode> {
    let broker = crate::open::broker(target)?;
    let (topology, vhost) =
        (to_declare(definitions, &broker)?, broker.virtual_host().unwrap_or_default());
    let left_out = definitions.left_out(vhost);
    let listed = left_out.join(", ");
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
