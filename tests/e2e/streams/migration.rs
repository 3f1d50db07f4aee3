//! The example's table moves to 16 shards and back and forth, under applications that are killed at random.

use std::{
    cell::{Cell, RefCell},
    collections::{BTreeMap, BTreeSet},
    process::{Command, Stdio},
    time::Duration,
};

use futures_util::future::join_all;
use serde_json::json;
use snapsync_tests::harness::{Engine, Process, Proxy, Run, found, until};
use tokio::{
    io::{AsyncBufReadExt, AsyncWriteExt, BufReader},
    time::{Instant, sleep, timeout_at},
};

use super::Shop;

const EXAMPLE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../example/migration");
/// Ids below this are only added to, by all at once. The others are written by one at a time.
const HOT: i64 = 3;

/// The writers' own log: what each balance may be. A write that was cut short may or may not count.
#[derive(Default)]
struct Log {
    balances: RefCell<BTreeMap<i64, BTreeSet<Option<i64>>>>,
    busy: RefCell<BTreeSet<i64>>,
    acknowledged: Cell<u32>,
    kills: Cell<u32>,
    is_over: Cell<bool>,
}

impl Log {
    fn note(&self, id: i64, amount: Option<i64>, is_certain: bool) {
        let mut balances = self.balances.borrow_mut();
        let before = balances.remove(&id).unwrap_or([None].into());
        let after = before.iter().map(|balance| amount.map(|amount| balance.unwrap_or(0) + amount));
        balances.insert(id, after.chain(before.iter().copied().filter(|_| !is_certain)).collect());
        self.busy.borrow_mut().remove(&id);
    }

    /// Keeps one application writing, and kills it now and then.
    async fn drive(
        &self,
        seed: u64,
        lifetime: std::ops::Range<u64>,
        command: impl Fn() -> Command,
    ) {
        let mut random = fastrand::Rng::with_seed(seed);
        while !self.is_over.get() {
            let mut command = tokio::process::Command::from(command());
            let mut child = command
                .stdin(Stdio::piped())
                .stdout(Stdio::piped())
                .kill_on_drop(true)
                .spawn()
                .unwrap();
            let (mut input, mut answers) =
                (child.stdin.take().unwrap(), BufReader::new(child.stdout.take().unwrap()).lines());
            assert_eq!(answers.next_line().await.unwrap().unwrap(), "ready");
            let death = Instant::now() + Duration::from_millis(random.u64(lifetime.clone()));
            while !self.is_over.get() {
                let id = if random.u8(..8) == 0 {
                    random.i64(..).rem_euclid(HOT)
                } else {
                    random.i64(HOT..400)
                };
                if id >= HOT && !self.busy.borrow_mut().insert(id) {
                    continue;
                }
                let amount = (id < HOT || random.u8(..4) > 0).then(|| random.i64(1..1 << 40));
                let line = amount
                    .map_or(format!("delete {id}\n"), |amount| format!("add {id} {amount}\n"));
                input.write_all(line.as_bytes()).await.unwrap();
                let Ok(answer) = timeout_at(death, answers.next_line()).await else {
                    child.kill().await.unwrap();
                    self.kills.set(self.kills.get() + 1);
                    self.note(id, amount, false);
                    break;
                };
                assert_eq!(
                    answer.unwrap().unwrap(),
                    "ok",
                    "a healthy application was stopped from writing"
                );
                self.acknowledged.set(self.acknowledged.get() + 1);
                self.note(id, amount, true);
                sleep(Duration::from_millis(5)).await;
            }
        }
    }
}

#[tokio::test]
async fn no_acknowledged_write_is_lost_there_and_back_again() {
    let (shop, log) = (Shop::open(Engine::Mariadb, "").await, Log::default());
    let (env, port, old) = (&shop.env, shop.database.port, shop.database.url());
    shop.run(&std::fs::read_to_string(format!("{EXAMPLE}/tables.sql")).unwrap()).await;
    shop.run("INSERT INTO points SELECT seq, seq FROM seq_200_to_2999").await;
    (200..3000).for_each(|id| log.note(id, Some(id), true));
    let command = |args: &str| {
        let mut command =
            env.command(&format!("--json migrate -c {EXAMPLE}/snapsync.toml points {args}"));
        command.env("OLD", &old).env("NEW", format!("{old}2")).stdin(Stdio::null());
        command
    };
    let migrate = async |args: &str| Run::of(command(args)).await;
    migrate("advance").await.fails(3, "has not begun");
    let (runner, node) = (RefCell::new(Process::spawn(command("run"))), env.node("").await);
    let (proxy, seed) = (
        Proxy::to(env.redis.port).await,
        std::env::var("SEED").map_or(0, |seed| seed.parse().unwrap()),
    );

    let rust = |name: &str, port: u16| {
        env.lab(&format!("writer redis://127.0.0.1:{port} {name} {old} {old}2"))
    };
    let java = || {
        let mut java = Command::new(concat!(
            env!("CARGO_MANIFEST_DIR"),
            "/../target/servers/opensearch/lib/jvm/bin/java"
        ));
        java.args([
            "-XX:TieredStopAtLevel=1",
            "-cp",
            "/usr/share/java/mariadb-java-client.jar",
            &format!("{EXAMPLE}/DualWriter.java"),
            &node.url,
            "java",
        ]);
        java.args(
            ["shop", "shop2"]
                .map(|database| format!("jdbc:mariadb://127.0.0.1:{port}/{database}?user=root")),
        );
        java
    };
    let applications = join_all([
        Box::pin(log.drive(seed + 1, 500..3000, || rust("restless", env.redis.port)))
            as std::pin::Pin<Box<dyn Future<Output = ()>>>,
        Box::pin(log.drive(seed + 2, 600_000..600_001, || rust("remote", proxy.port))),
        Box::pin(log.drive(seed + 3, 10_000..25_000, java)),
    ]);
    let operate = async {
        let mut random = fastrand::Rng::with_seed(seed);
        let switch = async || node.record("migration.points", "switch").await;
        until("all are listed", async || {
            switch().await.text.contains(r#"["java","remote","restless"]"#)
        })
        .await;
        let mut step = async |step: &str, phase: &str| {
            let what = format!("{step} leads to {phase}");
            let status = found(&what, async || {
                let run = migrate(step).await;
                assert!(matches!(run.status, 0 | 3), "{run:#?}");
                sleep(Duration::from_millis(100)).await;
                (run.status == 0).then(|| run.json())
            });
            assert_eq!(status.await["phase"], phase);
            sleep(Duration::from_millis(random.u64(..1500))).await;
            if random.bool() && phase != "done" {
                runner.borrow_mut().kill();
                env.redis.tell("DEL snapsync:{.stream.migration.points}:lease snapsync:{.stream.migration.points.back0}:lease").await;
                runner.replace(Process::spawn(command("run")));
            }
        };
        step("advance", "dual").await;
        assert_eq!(
            found("reads move", async || Some(migrate("reads 12.5 --allow 7").await)
                .filter(|run| run.status == 0))
            .await
            .json()["reads"],
            json!({ "percent": 12.5, "allow": [7] })
        );
        step("back", "copy").await;
        step("advance", "dual").await;
        step("advance", "flipped").await;
        step("back", "dual").await;

        // One application is cut off, and Redis forgets it. It writes on, and holds the next step up.
        until("it may advance", async || migrate("status").await.json()["blockers"] == json!([]))
            .await;
        proxy.cut();
        step("advance", "flipped").await;
        env.redis.tell("FLUSHALL").await;
        until("only it is waited for", async || {
            migrate("status").await.json()["applications"]
                == json!({ "java": true, "remote": false, "restless": true })
        })
        .await;
        migrate("advance")
            .await
            .fails(3, "the application remote has not confirmed flipped")
            .fails(3, "no clean verify");
        proxy.mend();

        step("advance", "new").await;
        step("back", "flipped").await;
        step("back", "dual").await;
        step("advance", "flipped").await;
        step("advance", "new").await;
        until("it asks", async || migrate("advance").await.stderr.contains("no way back")).await;
        step("advance --yes", "done").await;
        migrate("back").await.fails(3, "the migration is done");
        log.is_over.set(true);
    };
    tokio::join!(applications, operate);
    assert_eq!(runner.into_inner().exit().await, Some(0));
    assert_eq!(env.json("status").await["streams"], json!({}));

    let mut balances = BTreeMap::new();
    for shard in 0..16 {
        for row in shop.rows(&format!("SELECT * FROM shop2.points_{shard}")).await.into_values() {
            assert_eq!(row["id"].as_i64().unwrap() % 16, shard);
            balances.insert(row["id"].as_i64().unwrap(), row["balance"].as_i64().unwrap());
        }
    }
    for (id, possible) in log.balances.take() {
        let balance = balances.remove(&id);
        assert!(
            possible.contains(&balance),
            "{id} is {balance:?}, and none of the {} that the log allows",
            possible.len()
        );
    }
    println!(
        "{} writes were acknowledged, and {} applications killed",
        log.acknowledged.get(),
        log.kills.get()
    );
    assert!(balances.is_empty() && log.acknowledged.get() > 1000 && log.kills.get() > 5);
}
