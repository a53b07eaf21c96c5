//! TLS to the broker and to Postgres, with a private CA.

use std::assert_matches;
use std::path::Path;

use lapin_outbox::{Archiver, Broker, BrokerState, ConfigError, Outcome, ReliablePublisher};
use tokio::process::Command;

use crate::support::*;

/// Makes the CAs `ca` and `other`, `server` and `client` from the first, and `stranger` from the second.
async fn make_certificates(dir: &Path) {
    let new = "openssl req -x509 -newkey rsa:2048 -nodes -days 2";
    let mut script = ["ca", "other"]
        .map(|ca| format!("{new} -subj /CN={ca} -keyout {ca}.key -out {ca}.pem"))
        .join(";");
    for (name, ca) in [("server", "ca"), ("client", "ca"), ("stranger", "other")] {
        script += &format!(
            "; {new} -subj /CN={name} -CA {ca}.pem -CAkey {ca}.key -keyout {name}.key -out {name}.pem \
             -addext basicConstraints=CA:FALSE -addext subjectAltName=IP:127.0.0.1"
        );
    }
    // Postgres insists on owning its key, and as root it runs as nobody.
    script += "; [ $(id -u) != 0 ] || chown nobody server.key";
    output_of(Command::new("sh").args(["-ec", &script]).current_dir(dir)).await;
}

#[test]
#[ignore = "needs a server of its own"]
fn amqps_works_with_a_private_ca_and_a_client_certificate_and_names_what_is_wrong() {
    run(async |w: &World<sqlx::Sqlite>| {
        let server = Server::new("rabbitmq");
        make_certificates(&server.dir).await;
        let (dir, port) = (server.dir.display(), server.port("tls").await);
        server.configure(&format!(
            "listeners.ssl.1 = 127.0.0.1:{port}\nssl_options.cacertfile = {dir}/ca.pem\n\
             ssl_options.certfile = {dir}/server.pem\nssl_options.keyfile = {dir}/server.key\n\
             ssl_options.verify = verify_peer\nssl_options.fail_if_no_peer_cert = true\n"
        ));
        let w = &w.elsewhere(&w.database_url, &server.start().await).await;
        w.queue("q").await;
        let read = |name: String| std::fs::read(server.dir.join(name)).unwrap();
        let start = async |host: &str, ca: &str, client: Option<&str>| {
            let mut broker = Broker::url(format!("amqps://{host}:{port}")).unwrap();
            broker = broker.with_ca(read(format!("{ca}.pem"))).unwrap();
            if let Some(name) = client {
                let (certificate, key) = (read(format!("{name}.pem")), read(format!("{name}.key")));
                broker = broker.with_client_certificate(certificate, key).unwrap();
            }
            ReliablePublisher::builder(w.outbox.clone(), broker).start().await.unwrap()
        };

        for (host, ca, client, cause) in [
            ("127.0.0.1", "other", Some("client"), "UnknownIssuer"),
            ("localhost", "ca", Some("client"), "not valid for name"),
            ("127.0.0.1", "ca", None, "CertificateRequired"),
            ("127.0.0.1", "ca", Some("stranger"), "UnknownCA"),
        ] {
            let refused = start(host, ca, client).await;
            let names_it = |state| matches!(state, BrokerState::Down(why) if why.contains(cause));
            until(cause, async || names_it(refused.health().broker)).await;
        }
        let publisher = start("127.0.0.1", "ca", Some("client")).await;
        let receipt = publisher.publish(w.message("q", "library")).await.unwrap();
        assert_eq!(receipt.wait(PATIENCE).await, Outcome::Confirmed);
        publisher.shutdown(PATIENCE).await.unwrap();

        w.enqueue([w.message("q", "command")]).await;
        let relay = format!(
            "relay --until-empty --amqp-url amqps://127.0.0.1:{port} --amqp-ca {dir}/ca.pem"
        );
        w.cli(&format!("{relay} --amqp-cert {dir}/client.pem --amqp-key {dir}/ca.pem"))
            .await
            .fails(2, "private key");
        w.cli(&format!("{relay} --amqp-cert {dir}/client.pem --amqp-key {dir}/client.key"))
            .await
            .ok();
        assert_eq!(w.take_ids("q").await, ["library", "command"]);

        // Frames that lapin cannot parse are intercepted above TLS too.
        crate::unreadable::fill(w).await;
        let broker = Broker::url(format!("amqps://127.0.0.1:{port}")).unwrap();
        let broker = broker.with_ca(read("ca.pem".into())).unwrap();
        let broker =
            broker.with_client_certificate(read("client.pem".into()), read("client.key".into()));
        let archiver = Archiver::new(w.outbox.clone(), broker.unwrap(), w.named("q"));
        archiver.run_until_empty().await.unwrap();
        assert_each_once(&crate::unreadable::check_letters(w).await, &numbered(0..60));
    });
}

#[test]
#[ignore = "needs a server of its own"]
fn postgres_works_over_tls_and_a_wrong_certificate_is_refused() {
    run(async |w: &World<sqlx::Postgres>| {
        let server = Server::new("postgres");
        make_certificates(&server.dir).await;
        let dir = server.dir.display();
        server.configure(&format!(
            "ssl = on\nssl_cert_file = '{dir}/server.pem'\nssl_key_file = '{dir}/server.key'\n"
        ));
        let url = format!("{}?sslmode=verify-full&sslrootcert={dir}", server.start().await);
        w.queue("q").await;
        let secure = w.elsewhere(&format!("{url}/ca.pem"), &w.url).await;
        assert_eq!(secure.count("pg_stat_ssl WHERE ssl AND pid = pg_backend_pid()").await, 1);
        secure.enqueue([w.message("q", 1)]).await;
        secure.cli("relay --until-empty").await.ok();
        assert_eq!(w.take_ids("q").await, ["1"]);
        w.cli(&format!("status --database-url {url}/other.pem")).await.fails(1, "UnknownIssuer");
    });
}

#[tokio::test]
async fn certificates_that_could_not_be_used_are_refused_at_once() {
    let dir = tempfile::tempdir().unwrap();
    make_certificates(dir.path()).await;
    let read = |name| std::fs::read_to_string(dir.path().join(name)).unwrap();
    let secure = || Broker::url("amqps://127.0.0.1").unwrap();
    let as_windows_saves_it = format!("\u{feff}{}", read("ca.pem").replace('\n', "\r\n"));
    secure().with_ca(as_windows_saves_it).unwrap();
    for refused in [
        secure().with_ca("not PEM"),
        secure().with_ca(read("ca.key")),
        secure().with_client_certificate(read("client.pem"), read("client.pem")),
        Broker::url("amqp://127.0.0.1").unwrap().with_ca(read("ca.pem")),
    ] {
        assert_matches!(refused, Err(ConfigError::Tls(_)));
    }
}
