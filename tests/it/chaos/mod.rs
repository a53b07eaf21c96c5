//! Producers, relays and consumers in processes of their own, under random faults. `scripts/chaos` runs it.

mod check;
mod faults;
mod ledger;
mod producer;

use std::time::{Duration, Instant};

use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};

use crate::support::*;
use faults::Stage;

const PRODUCERS: usize = 3;
/// How many rounds the consumers may fall behind. Any further, and most effects would come after the
/// last fault.
const CONSUMERS_LAG: usize = 10;
/// Far more than a million messages need, even with consumers.
const LONGEST_RUN: Duration = Duration::from_hours(3);

#[test]
#[ignore = "run by scripts/chaos"]
fn postgres() {
    play::<sqlx::Postgres>("chaos::postgres");
}

#[test]
#[ignore = "run by scripts/chaos"]
fn sqlite() {
    play::<sqlx::Sqlite>("chaos::sqlite");
}

fn play<DB: TestDb>(test: &str) {
    match std::env::var("ROLE") {
        Ok(role) => tokio::runtime::Runtime::new().unwrap().block_on(async {
            match role.strip_prefix("consume ") {
                Some(queue) => ledger::run::<DB>(queue).await,
                None => producer::run::<DB>(&role).await,
            }
        }),
        Err(_) => in_this_world(World::<DB>::new(), LONGEST_RUN, async |w| direct(w, test).await),
    }
}

async fn direct<DB: TestDb>(w: &World<DB>, test: &str) {
    let number =
        |name: &str, default| std::env::var(name).map_or(default, |n| n.parse().expect(name));
    let (seed, messages) = (number("CHAOS_SEED", 1), number("CHAOS_MESSAGES", 20_000));
    let consumers = number("CHAOS_CONSUMERS", 0);
    let (rabbit, postgres, began) =
        (Server::new("rabbitmq"), Server::new("postgres"), Instant::now());
    let database_url = if DB::POSTGRES { postgres.start().await } else { w.database_url.clone() };
    let w = &w.elsewhere(&database_url, &rabbit.start().await).await;
    w.quorum_queue("q").await;
    if consumers > 0 {
        ledger::open(w).await;
    }

    let mut stage = Stage::new(w, &rabbit, &postgres, seed as u64);
    for role in [None; 3].into_iter().chain(vec![Some(test); consumers]) {
        stage.add(role).await;
    }
    let rounds = number("CHAOS_FAULTS", (messages / 8000).max(stage.kinds()));
    assert!(rounds > 0, "CHAOS_FAULTS must be at least 1");
    let mut producers = Vec::new();
    for index in 0..PRODUCERS {
        let mut command = respawn(test, &format!("{seed} {index} {}", w.name));
        let mut child =
            command.env("DATABASE_URL", &database_url).env("AMQP_URL", &w.url).spawn().unwrap();
        let (orders, replies) =
            (child.stdin.take().unwrap(), BufReader::new(child.stdout.take().unwrap()));
        producers.push((child, orders, replies.lines()));
    }
    // Each round, every lane of every producer stores a share while one fault strikes.
    let share = messages.div_ceil(rounds * PRODUCERS * producer::LANES);
    for round in 0..rounds {
        if consumers > 0 {
            let due = round.saturating_sub(CONSUMERS_LAG) * share * PRODUCERS * producer::LANES;
            within(PATIENCE * 10, "the consumers keep up", async || {
                stage.recover(Instant::now()).await;
                ledger::newest_position(w).await >= due
            })
            .await;
        }
        for (_, orders, _) in &mut producers {
            orders.write_all(format!("{share}\n").as_bytes()).await.unwrap();
        }
        stage.strike(round).await;
        for (_, _, replies) in &mut producers {
            while !replies.next_line().await.unwrap().expect("a producer died").ends_with("stored")
            {
            }
        }
    }
    let struck = stage.calm().await;
    within(PATIENCE * 5, "it drains", async || {
        w.outbox.stats().await.is_ok_and(|s| s.pending == 0)
    })
    .await;
    let w = w.elsewhere(&database_url, &w.url).await;
    let (lanes, each) = (PRODUCERS * producer::LANES, share * rounds);
    if consumers > 0 {
        ledger::until_handled(&w, lanes * each, async || drop(stage.calm().await)).await;
    }
    drop((stage, producers));

    let tally = check::read_queue(&w, lanes, each).await;
    let dead = w.dead_ids().await;
    println!("\n{}, seed {seed}, {:.0?}: {rounds} faults {struck:?}", DB::NAME, began.elapsed());
    println!("{tally}, dead {}", dead.len());
    if consumers > 0 {
        let audit = ledger::audit(&w, lanes * each).await;
        let due = (lanes * each * (each + 1) / 2) as i64;
        println!("{audit}, of {due}");
        assert_eq!(audit, ledger::Audit { lost: 0, repeated: 0, out_of_order: 0, total: due });
    }
    assert_eq!((tally.lost, tally.out_of_order, tally.uninvited), (0, 0, 0));
    assert_eq!(dead, Vec::from_iter((consumers > 0).then_some(ledger::CRASHING_ID)));
}
