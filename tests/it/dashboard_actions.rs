//! What an operator does on the dashboard, over plain HTTP.

use axum::http::{HeaderMap, Method, StatusCode, Uri};
use lapin_outbox::{Filter, HandlerError, Message, Pause, State};

use crate::finding::one_in_each_state;
use crate::support::*;

on_both!(
    nested_under_a_path_it_replays_only_what_was_confirmed,
    behind_a_proxy_that_changes_its_host_and_path_it_still_works,
    a_confirmation_spells_out_what_it_covers,
    one_discard_can_be_undone,
    a_reload_repeats_nothing_and_it_says_when_someone_else_was_first,
    a_form_that_is_sent_twice_resends_once,
    other_messages_are_not_erased_in_place_of_those_confirmed,
    a_key_whose_head_dies_during_the_confirmation_is_still_redirected,
    a_change_that_fails_in_the_background_is_shown,
    the_messages_of_a_parked_key_are_seen_and_redirected_together,
    letters_of_a_consumer_and_an_archiver_go_back_to_their_queues,
    it_retries_pauses_resends_erases_and_sets_retention,
);

async fn nested_under_a_path_it_replays_only_what_was_confirmed<DB: TestDb>(w: &World<DB>) {
    w.queue("q").await;
    w.kill([w.messages("typo", 0..70), w.messages("other", 70..75)].concat()).await;
    let pages = Pages::open(&w.outbox).await;
    let confirmation = pages.get("?page=letters&action=replay&routing_key=typo").await;
    assert!(confirmation.contains("Replay 70 dead letters?") && w.stats().await.dead == 75);
    w.kill([w.message("typo", "too late")]).await;
    assert_eq!(pages.submit(&confirmation.replace("count=70", "count=69"), &[]).await.0, 409);
    assert_says(
        &pages.confirm(&confirmation, &["to_routing_key=q"]).await,
        &["Replayed 70 dead letters"],
    );
    w.cli("relay --until-empty").await.ok();
    assert_each_once(&w.take_ids("q").await, &numbered(0..70));
    pages.until("", "Dead 6").await;
}

async fn behind_a_proxy_that_changes_its_host_and_path_it_still_works<DB: TestDb>(w: &World<DB>) {
    w.kill(w.messages("typo", 0..2)).await;
    let Pages(upstream) = Pages::open(&w.outbox).await;
    let forward = async move |method: Method, uri: Uri, headers: HeaderMap| {
        let pass_on =
            |name: &str, given| Some(format!("{name}: {}", headers.get(given)?.to_str().unwrap()));
        let passed = [pass_on("X-Forwarded-Host", "host"), pass_on("Origin", "origin")];
        let args = passed
            .iter()
            .flatten()
            .flat_map(|header| ["-H", header])
            .chain(["-X", method.as_str()]);
        let url = format!("{upstream}?{}", uri.query().unwrap_or_default());
        let (status, response) = http(&url, &args.collect::<Vec<_>>()).await;
        let redirect = (status == 303).then(|| [("location", location(&response).to_owned())]);
        (
            StatusCode::from_u16(status).unwrap(),
            redirect,
            response.split_once("\r\n\r\n").unwrap().1.to_owned(),
        )
    };
    let origin =
        Pages::serve(axum::Router::new().route("/tools/queue", axum::routing::any(forward))).await;
    let pages = Pages(format!("{origin}/tools/queue"));
    let list = pages.follow(&pages.until("", "Dead 2").await, "<dt>Dead<").await;
    let confirmation = pages.follow(&pages.follow(&list, "<code>1<").await, "Discard…").await;
    let discard = target(&confirmation, "method=\"post\"");
    assert_eq!(
        pages.request(&discard, &["-d", "", "-H", "Origin: http://elsewhere.example"]).await.0,
        403
    );
    let (_, result) =
        pages.request(&discard, &["-L", "-d", "", "-H", &format!("Origin: {origin}")]).await;
    assert!(result.contains("Discarded 1 dead letter") || result.contains("Under way"), "{result}");
    until("it is discarded", async || w.dead_ids().await == ["0"]).await;
}

async fn a_confirmation_spells_out_what_it_covers<DB: TestDb>(w: &World<DB>) {
    w.kill([w.message("typo", "first"), w.message("other", "second")]).await;
    let pages = Pages::open(&w.outbox).await;
    let list = pages.get("?page=letters&routing_key=typo").await;
    let form = list.split("<form").find(|form| form.contains("name=\"routing_key\"")).unwrap();
    let form = form.split_once("</form>").unwrap().0;
    assert!(
        form.contains("autocomplete=\"off\"") && form.contains("name=\"action\" value=\"discard\"")
    );
    assert_eq!(form.matches("name=\"routing_key\"").count(), 1, "the buttons use the box");

    let one = pages.follow(&pages.follow(&list, "<code>first<").await, "Discard…").await;
    assert_says(
        &one,
        &["Discard 1 dead letter?", &format!("first dead {} → typo unroutable", w.name)],
    );
    let typed = pages.get("?page=messages&state=dead&routing_key=other&action=discard").await;
    assert_says(&typed, &["Routing key other", "second dead"]);
    assert_says(
        &pages.get("?page=letters&action=erase").await,
        &["State dead", "covers every one", "cannot be undone"],
    );
}

async fn one_discard_can_be_undone<DB: TestDb>(w: &World<DB>) {
    w.kill([w.messages("meant", 0..10), w.messages("mistaken", 10..120)].concat()).await;
    let pages = Pages::open(&w.outbox).await;
    pages.confirm(&pages.get("?action=discard&routing_key=meant").await, &[]).await;
    let mistake = pages.confirm(&pages.get("?action=discard").await, &[]).await;
    let undo = pages.follow(&mistake, "Undo…").await;
    assert_says(&undo, &["Restore 110 dead letters?", "nothing is sent"]);
    assert_says(
        &pages.follow(&pages.until("", "Discarded 120").await, "Undo…").await,
        &["Restore 110 dead letters?"],
    );
    assert_says(&pages.confirm(&undo, &[]).await, &["Restored 110"]);
    assert_eq!((w.dead_ids().await, w.stats().await.pending), (numbered(10..120), 0));
}

async fn a_reload_repeats_nothing_and_it_says_when_someone_else_was_first<DB: TestDb>(
    w: &World<DB>,
) {
    w.kill(w.messages("typo", 0..5)).await;
    let pages = Pages::open(&w.outbox).await;
    let confirmation = pages.get("?page=letters&action=replay").await;
    let colleagues = Pages::open(&w.outbox).await;
    w.cli("dead discard --id 0").await.ok();
    let (_, redirect) = pages.submit(&confirmation, &[]).await;
    for _ in 0..2 {
        let page = pages.until(location(&redirect), "Replayed 4 dead letters").await;
        assert_says(&page, &["1 dead letter that you confirmed no longer matched: someone else"]);
    }
    let again = colleagues.confirm(&confirmation, &[]).await;
    assert_says(&again, &["Nothing was done", "someone else"]);
    assert!(!again.contains("class=\"notice good\""));
}

async fn a_change_that_fails_in_the_background_is_shown<DB: TestDb>(w: &World<DB>) {
    w.kill(w.messages("typo", 0..3)).await;
    let pages = Pages::open(&w.outbox).await;
    let confirmation = pages.get("?action=discard").await;
    let mut lock = DB::open(&w.database_url).await.begin().await.unwrap();
    let hold = "UPDATE outbox_dead_letters SET attempts = 1";
    DB::run(&mut lock, hold.into()).await.unwrap();
    let (_, redirect) = pages.submit(&confirmation, &[]).await;
    let under_way = pages.get(location(&redirect)).await;
    assert!(
        words(&under_way).starts_with("Under way") && under_way.contains("http-equiv=\"refresh\"")
    );
    assert_says(&pages.get("").await, &["Discard 3 dead letters", "is under way"]);

    let refuse = match DB::POSTGRES {
        true => "CREATE FUNCTION refuse() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN RAISE 'disk on fire'; END $$;
                 CREATE TRIGGER refuse BEFORE UPDATE ON outbox_dead_letters EXECUTE FUNCTION refuse()",
        false => "CREATE TRIGGER refuse BEFORE UPDATE ON outbox_dead_letters BEGIN SELECT RAISE(ABORT, 'disk on fire'); END",
    };
    DB::run(&mut lock, refuse.into()).await.unwrap();
    lock.commit().await.unwrap();
    for query in [location(&redirect), ""] {
        assert_says(&pages.until(query, "failed after 0").await, &["disk on fire"]);
    }
}

async fn the_messages_of_a_parked_key_are_seen_and_redirected_together<DB: TestDb>(w: &World<DB>) {
    w.queue("q").await;
    w.kill((0..6).map(|n| w.step("typo", n / 5, n))).await;
    let pages = Pages::open(&w.outbox).await;
    let key = pages.follow(&pages.until("", "Parked keys").await, "<span class=\"count\">4<").await;
    assert_eq!(listed(&key), 5);
    let confirmation =
        pages.follow(&pages.follow(&key, "<code>0 0<").await, "Redirect the whole key").await;
    assert_says(&confirmation, &["Redirect 5 messages?"]);
    let (status, again) = pages.submit(&confirmation, &[]).await;
    assert!(status == 400 && words(&again).contains("Give a new exchange"));
    assert_says(&pages.confirm(&again, &["to_routing_key=q"]).await, &["Redirected 5 messages"]);
    w.cli("relay --until-empty").await.ok();
    assert_eq!(w.take_ids("q").await, ["0 0", "0 1", "0 2", "0 3", "0 4"]);
}

async fn letters_of_a_consumer_and_an_archiver_go_back_to_their_queues<DB: TestDb>(w: &World<DB>) {
    w.create_records().await;
    w.queue("billing").await;
    w.queue("dead").await;
    let net =
        [("x-dead-letter-exchange", text(&w.name)), ("x-dead-letter-routing-key", text("dead"))];
    w.queue_with("shipping", net).await;
    let refuses = |delivery: &lapin_outbox::Delivery| {
        (delivery.body() == b"-1").then(|| HandlerError::permanent("negative"))
    };
    let _consumer = Recorder::broken(w.consumer("billing").await, refuses).await;
    w.enqueue([
        Message::json(&w.name, "billing", &-1).unwrap().with_id("bill"),
        w.message("shipping", "parcel"),
    ])
    .await;
    w.until_depth("shipping", 1).await;
    let got =
        w.channel.basic_get(w.named("shipping").into(), Default::default()).await.unwrap().unwrap();
    got.delivery.reject(Default::default()).await.unwrap();
    w.until_depth("dead", 1).await;
    w.archiver("dead").run_until_empty().await.unwrap();
    w.until_dead(2).await;

    let pages = Pages::open(&w.outbox).await;
    let overview = pages.until("", "Dead 2").await;
    assert_says(
        &overview,
        &["handler_failed negative", "rejected", &format!("Consumer of {}", w.named("billing"))],
    );
    assert_eq!(
        w.outbox.redirect(Filter::all().exchange(&w.name), "elsewhere", None).await.unwrap(),
        0
    );
    let mut letters = Vec::new();
    for (id, queue) in [("bill", "billing"), ("parcel", "shipping")] {
        let list = pages.get(&format!("?page=letters&queue={}", w.named(queue))).await;
        let letter = pages.follow(&list, &format!("<code>{id}<")).await;
        assert_says(&letter, &[&format!("{} → {queue} in {}", w.name, w.named(queue)), "Received"]);
        letters.push(letter);
    }
    let correction = pages.follow(&letters[0], "Correct the body").await;
    let (status, again) = pages.submit(&correction, &["body=[1,"]).await;
    assert!(status == 400 && again.contains("must be JSON") && again.contains("[1,</textarea>"));
    pages.confirm(&again, &["body=[\r\n1]"]).await;
    w.until_effects(1).await;
    assert_eq!(w.effects().await, ["[\n1]"]);
    pages.confirm(&pages.follow(&letters[1], "Replay…").await, &[]).await;
    w.until_depth("shipping", 1).await;
    assert_eq!(w.take("shipping").await[0].routing_key.as_str(), "shipping");
}

async fn it_retries_pauses_resends_erases_and_sets_retention<DB: TestDb>(w: &World<DB>) {
    one_in_each_state(w).await;
    w.queue("new").await;
    let pages = Pages::open(&w.outbox).await;
    let act = async |query: &str, question: &str, fields: &[&str]| {
        let confirmation = pages.get(query).await;
        assert_says(&confirmation, &[question]);
        assert!(words(&pages.confirm(&confirmation, fields).await).starts_with("Done"), "{query}");
    };
    let settings = async || w.outbox.settings().await.unwrap();
    act("?action=retry&q=order", "Retry 1 message?", &[]).await;
    assert_eq!(w.find(Filter::all().state(State::Retrying)).await[0].next_at, None);
    act("?action=resend&q=order", "Resend 1 message?", &[&format!("to_queue={}", w.named("new"))])
        .await;
    assert_eq!(w.find_ids(Filter::all().queue(w.named("new"))).await, ["sent"]);
    act("?action=erase&q=stuck", "Erase 2 messages?", &[]).await;
    assert_eq!(w.find(Filter::all().named("stuck")).await, []);
    assert_says(&pages.request("?page=message&sequence=3", &[]).await.1, &["erased"]);

    act("?action=pause&queue=billing", "Pause the queue \"billing\"?", &[]).await;
    assert!(settings().await.paused.contains(&Pause::Queue("billing".into())));
    assert_says(&pages.get("?page=controls").await, &["The queue \"billing\" Resume"]);
    act("?action=resume", "End every pause?", &[]).await;
    act("?action=keep_discarded&keep=30d", "for 30days? Deletes now 0 messages", &[]).await;
    act("?action=keep_sent&keep=off", "Stop keeping sent messages? Deletes now 1 message", &[])
        .await;
    let settings = settings().await;
    assert_eq!(
        (settings.paused, settings.keep_sent, settings.keep_discarded),
        (vec![], None, Some(ms(30 * 86_400_000)))
    );
}

async fn a_form_that_is_sent_twice_resends_once<DB: TestDb>(w: &World<DB>) {
    one_in_each_state(w).await;
    let pages = Pages::open(&w.outbox).await;
    let confirmation = pages.get("?action=resend").await;
    let results =
        tokio::join!(pages.confirm(&confirmation, &[]), pages.confirm(&confirmation, &[]));
    for result in [results.0, results.1, pages.confirm(&confirmation, &[]).await] {
        assert_says(&result, &["Resent 1 message"]);
    }
    assert_eq!(w.count("outbox_messages WHERE id = 'sent'").await, 1);
}

async fn other_messages_are_not_erased_in_place_of_those_confirmed<DB: TestDb>(w: &World<DB>) {
    w.outbox.pause(Pause::Exchange("a".into())).await.unwrap();
    w.enqueue(["a", "b"].map(|exchange| Message::new(exchange, "", ""))).await;
    let pages = Pages::open(&w.outbox).await;
    let confirmation = pages.get("?action=erase&state=paused").await;
    w.outbox.resume(Pause::All).await.unwrap();
    w.outbox.pause(Pause::Exchange("b".into())).await.unwrap();
    let (status, again) = pages.submit(&confirmation, &[]).await;
    assert_eq!((status, w.stats().await.pending), (409, 2));
    assert_says(&pages.confirm(&again, &[]).await, &["Erased 1 message"]);
    assert_eq!(w.count("outbox_messages WHERE exchange = 'a'").await, 1);
}

async fn a_key_whose_head_dies_during_the_confirmation_is_still_redirected<DB: TestDb>(
    w: &World<DB>,
) {
    w.queue("q").await;
    w.enqueue((0..3).map(|n| w.step("typo", "key", n))).await;
    let pages = Pages::open(&w.outbox).await;
    let confirmation = pages.get("?action=redirect&ordering_key=key").await;
    w.kill([]).await;
    assert_says(
        &pages.confirm(&confirmation, &["to_routing_key=q"]).await,
        &["Redirected 3 messages"],
    );
    w.cli("relay --until-empty").await.ok();
    assert_eq!(w.take_ids("q").await, ["key 0", "key 1", "key 2"]);
}
