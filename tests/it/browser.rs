//! The dashboard in headless Chromium, which `.ci/run` installs. With `SCREENSHOTS` set to a folder,
//! each page is saved there, wide in light and narrow in dark.

use std::process::Stdio;

use base64::Engine;
use lapin_outbox::{Message, Pause, Setting};
use serde_json::{Value, json};
use tokio::process::Command;

use crate::support::*;

on_both!(
    #[ignore = "needs chromedriver"]
    an_operator_finds_a_dead_letter_and_replays_it_to_the_right_key
);

const ENTER: &str = "\u{e007}";

/// A WebDriver session's URL.
struct Browser(String);

impl Browser {
    async fn call(&self, path: &str, body: Value) -> Result<Value, String> {
        let (status, response) =
            http(&format!("{}{path}", self.0), &["-d", &body.to_string()]).await;
        let mut answer: Value =
            serde_json::from_str(response.split_once("\r\n\r\n").unwrap().1).unwrap();
        if status == 200 { Ok(answer["value"].take()) } else { Err(response) }
    }

    async fn devtools(&self, command: &str, params: Value) -> Value {
        self.call("/goog/cdp/execute", json!({"cmd": command, "params": params})).await.unwrap()
    }

    /// Waits for an element, and returns its path.
    async fn find(&self, xpath: &str) -> String {
        let find = async || self.call("/element", json!({"using": "xpath", "value": xpath})).await;
        let mut found = Err(String::new());
        until(&format!("the page has {xpath}"), async || {
            found = find().await;
            found.is_ok()
        })
        .await;
        let found = found.unwrap();
        format!(
            "/element/{}",
            found.as_object().unwrap().values().next().unwrap().as_str().unwrap()
        )
    }

    /// All that the operator does is from the keyboard.
    async fn press(&self, xpath: &str, keys: &str) {
        self.call(&format!("{}/value", self.find(xpath).await), json!({"text": keys}))
            .await
            .unwrap();
    }

    async fn script(&self, script: &str) -> Value {
        self.call("/execute/sync", json!({"script": script, "args": []})).await.unwrap()
    }

    /// Also checks that nothing is off the side of the screen, on a desk or on a phone.
    async fn arrives_at(&self, page: &str, xpath: &str) {
        for (width, scheme) in [(380, "dark"), (1240, "light")] {
            let screen =
                json!({"width": width, "height": 700, "deviceScaleFactor": 1, "mobile": false});
            self.devtools("Emulation.setDeviceMetricsOverride", screen).await;
            let features = json!([{"name": "prefers-color-scheme", "value": scheme}]);
            self.devtools("Emulation.setEmulatedMedia", json!({"features": features})).await;
            self.find(xpath).await;
            let too_wide = "return [...document.querySelectorAll('html, .scroll')].some(box => box.scrollWidth > box.clientWidth)";
            assert_eq!(self.script(too_wide).await, false, "{page} at {width} pixels");
            let Ok(folder) = std::env::var("SCREENSHOTS") else { continue };
            let height = self.script("return document.documentElement.scrollHeight").await;
            let clip = json!({"x": 0, "y": 0, "width": width, "height": height, "scale": 1});
            let shot = self
                .devtools(
                    "Page.captureScreenshot",
                    json!({"captureBeyondViewport": true, "clip": clip}),
                )
                .await;
            let png = base64::prelude::BASE64_STANDARD.decode(shot["data"].as_str().unwrap());
            std::fs::write(format!("{folder}/{page}-{width}.png"), png.unwrap()).unwrap();
        }
    }
}

async fn an_operator_finds_a_dead_letter_and_replays_it_to_the_right_key<DB: TestDb>(
    w: &World<DB>,
) {
    w.queue("order.placed").await;
    let order = |n: u32| {
        let body = json!({"order": n, "note": "<b>ring twice</b>", "items": [{"sku": "A-1"}]});
        let message = Message::json(&w.name, "order.plcaed", &body).unwrap();
        message.with_id(format!("order-{n}")).with_header("tenant", "acme")
    };
    let keyed = |n| order(n).with_reference("customer-7").with_ordering_key("customer-7");
    w.outbox.set(Setting::KeepSent(Some(ms(86_400_000)))).await.unwrap();
    w.outbox.pause(Pause::Queue("invoices".into())).await.unwrap();
    w.kill([order(1), order(2), keyed(3), keyed(4), w.message("other", 5)]).await;
    w.leave_retrying(w.messages("order.shipped", 6..9)).await;
    let (_relay, (_dashboard, url)) = (w.start().await, w.dashboard("").await);

    let mut driver = Command::new("chromedriver");
    let mut driver = driver
        .arg("--port=0")
        .stdout(Stdio::piped())
        .kill_on_drop(true)
        .spawn()
        .expect("chromedriver");
    let port = announced(driver.stdout.take().unwrap(), "successfully on port ").await;
    let sessions = Browser(format!("http://127.0.0.1:{}/session", port.trim_end_matches('.')));
    let args = [
        "--headless",
        "--no-sandbox",
        "--disable-dev-shm-usage",
        "--no-proxy-server",
        "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
        "--window-size=1240,700",
    ];
    let wanted = json!({"capabilities": {"alwaysMatch": {"goog:chromeOptions": {"args": args}}}});
    let session = sessions.call("", wanted).await.unwrap();
    let browser = Browser(format!("{}/{}", sessions.0, session["sessionId"].as_str().unwrap()));
    let journey = async {
        browser.call("/url", json!({"url": format!("{url}?still=true")})).await.unwrap();
        until("the first page has its figures", async || {
            browser.call("/refresh", json!({})).await.unwrap();
            let text = browser.script("return document.body.innerText").await.to_string();
            text.contains("Parked keys") && text.contains("connected")
        })
        .await;
        let group = "//tr[contains(., 'order.plcaed')]//a";
        browser.arrives_at("overview", group).await;
        browser.press(group, ENTER).await;
        browser.arrives_at("letters", "//strong[. = '3 dead letters']").await;

        // After Back, and with a filter that was typed but not applied, the buttons use what the boxes show.
        browser.press("//input[@name = 'queue']", &format!("none{ENTER}")).await;
        browser.find("//p[contains(., 'No dead letter matches')]").await;
        browser.call("/back", json!({})).await.unwrap();
        browser.find("//strong[. = '3 dead letters']").await;
        // A browser may keep the page as it was left, with the typing.
        let is_typed =
            browser.script("return document.querySelector('[name=queue]').value").await == "none";
        browser.press("//button[@value = 'discard']", ENTER).await;
        let heading = if is_typed { "Nothing to do" } else { "Discard 3 dead letters?" };
        browser.find(&format!("//h1[. = '{heading}']")).await;
        browser.press("//a[. = 'Dead letters']", ENTER).await;
        browser.find("//strong[. = '4 dead letters']").await;
        browser.press("//main//input[@name = 'q']", "order-1").await;
        browser.press("//button[@value = 'discard']", ENTER).await;
        browser.arrives_at("discard", "//h1[. = 'Discard 1 dead letter?']").await;
        browser.press("//form[@method = 'post']//button", ENTER).await;
        browser.arrives_at("done", "//p[. = 'Discarded 1 dead letter.']").await;
        browser.call("/refresh", json!({})).await.unwrap();
        browser.press("//a[. = 'Undo…']", ENTER).await;
        browser.press("//form[@method = 'post']//button", ENTER).await;
        browser.find("//p[. = 'Restored 1 dead letter.']").await;

        browser.press("//header//input[@name = 'q']", &format!("customer-7{ENTER}")).await;
        browser.arrives_at("search", "//strong[. = '2 messages']").await;
        browser.press("//a[. = 'order-4']", ENTER).await;
        browser.arrives_at("parked", "//h1[. = 'Parked message']").await;
        browser.press("//a[. = 'Controls']", ENTER).await;
        browser.arrives_at("controls", "//h1[. = 'Controls']").await;
        browser.press("//input[@name = 'exchange']", &format!("orders{ENTER}")).await;
        browser.arrives_at("pause", "//h1[starts-with(., 'Pause the exchange')]").await;

        browser.press("//header//input[@name = 'q']", &format!("order-2{ENTER}")).await;
        browser.press("//a[. = 'order-2']", ENTER).await;
        browser.arrives_at("letter", "//pre[contains(., '\"note\": \"<b>ring twice</b>\"')]").await;
        browser.press("//a[. = 'Correct the body…']", ENTER).await;
        browser.arrives_at("correct", "//h1[. = 'Replay 1 dead letter?']").await;
        browser.press("//textarea", ENTER).await;
        browser.press("//input[@name = 'to_routing_key']", &format!("order.placed{ENTER}")).await;
        browser.find("//p[. = 'Replayed 1 dead letter.']").await;
        browser
            .call("/url", json!({"url": format!("{url}?page=message&sequence=2")}))
            .await
            .unwrap();
        browser.arrives_at("sent", "//h1[. = 'Sent message']").await;
        browser
            .call("/url", json!({"url": format!("{url}?page=message&sequence=abc")}))
            .await
            .unwrap();
        browser.arrives_at("error", "//p[@role = 'alert']").await;
    };
    let outcome =
        futures_util::FutureExt::catch_unwind(std::panic::AssertUnwindSafe(journey)).await;
    // This is what ends Chromium.
    http(&browser.0, &["-XDELETE"]).await;
    outcome.unwrap();

    let [arrived] = &w.take("order.placed").await[..] else { panic!("not one") };
    assert_eq!((&*id_of(arrived), w.stats().await.dead), ("order-2", 3));
    assert_eq!(arrived.data, [order(2).body(), b"\n"].concat());
}
