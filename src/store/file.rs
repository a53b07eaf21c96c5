//! Notices when a SQLite file is moved away or replaced.
//!
//! An open connection keeps to the file that it opened, wherever that is now. Its commits would go where
//! no other process looks, and its reads would never change.

use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

use parking_lot::Mutex;
use sqlx::{Pool, SqlStr};
use tokio::time::Instant;

use super::session::in_time;
use super::{Database, Store, close_idle_connections};
use crate::error::Error;
use crate::tuning::FILE_CHANGE_PAUSE;

const MISSING: &str = "has been moved or deleted";
const REPLACED: &str = "has been replaced; the new one will be opened in a moment";
const LOG_LEFT_BEHIND: &str = "has been replaced, but the old one's write-ahead log is still beside it, and would \
    corrupt it; stop whatever else has it open, and move the files that end in -wal and -shm to the old one";

/// A file's device and inode.
type Identity = (u64, u64);

/// Also returns its length.
fn identify(path: &Path) -> Option<(Identity, u64)> {
    cfg_select! {
        unix => {
            use std::os::unix::fs::MetadataExt;
            std::fs::metadata(path).ok().map(|file| ((file.dev(), file.ino()), file.len()))
        }
        // Other systems do not let an open file move.
        _ => None,
    }
}

pub(super) struct FileWatch {
    path: PathBuf,
    log_path: PathBuf,
    state: Mutex<Opened>,
    changes: AtomicU64,
}

/// What the pool's connections have open. A database in memory never has a file.
#[derive(Default)]
struct Opened {
    file: Option<Identity>,
    log: Option<Identity>,
    /// Since when the path has been known to lead elsewhere.
    lost_at: Option<Instant>,
}

impl FileWatch {
    pub(super) fn new(path: PathBuf) -> Self {
        let mut log_path = path.clone().into_os_string();
        log_path.push("-wal");
        let watch =
            Self { path, log_path: log_path.into(), state: Mutex::default(), changes: 0.into() };
        watch.is_in_place();
        watch
    }

    fn is_in_place(&self) -> bool {
        let (now_there, mut opened) =
            (identify(&self.path).map(|(file, _)| file), self.state.lock());
        opened.file = opened.file.or(now_there);
        let is_in_place = opened.lost_at.is_none() && opened.file == now_there;
        if is_in_place && opened.file.is_some() {
            // The log is made anew whenever the last connection has closed.
            opened.log = identify(&self.log_path).map(|(log, _)| log);
        }
        is_in_place
    }

    /// Says whether this is news.
    fn note_loss(&self) -> bool {
        let mut opened = self.state.lock();
        let is_news = opened.lost_at.is_none();
        if is_news {
            opened.lost_at = Some(Instant::now());
            self.changes.fetch_add(1, SeqCst);
        }
        is_news
    }

    /// Goes on with the file that is at the path now, or says why not yet.
    fn adopt(&self, has_connections: bool) -> Result<(), &'static str> {
        let mut opened = self.state.lock();
        let log = identify(&self.log_path).filter(|(_, length)| *length > 0).map(|(log, _)| log);
        // Once the old log has been seen empty or gone, whatever is written there is the next file's.
        opened.log = opened.log.filter(|old| log == Some(*old));
        let (has_old_log, (file, _)) = (opened.log.is_some(), identify(&self.path).ok_or(MISSING)?);
        match opened.lost_at {
            None => {}
            Some(_) if has_old_log && opened.file != Some(file) => return Err(LOG_LEFT_BEHIND),
            Some(lost_at) if has_connections || lost_at.elapsed() < FILE_CHANGE_PAUSE => {
                return Err(REPLACED);
            }
            Some(_) => *opened = Opened { file: Some(file), ..Opened::default() },
        }
        Ok(())
    }
}

impl<DB: Database> Store<DB> {
    /// How often the database's file has been found moved. Row numbers from before mean nothing after.
    pub(crate) fn file_changes(&self) -> u64 {
        self.file.as_ref().map_or(0, |watch| watch.changes.load(SeqCst))
    }

    /// Fails from when the file has moved until every connection to it is closed, and a file is in its place.
    pub(super) async fn check_file(&self) -> Result<(), Error> {
        match &self.file {
            // Boxed, to keep every statement's future small.
            Some(watch) if !watch.is_in_place() => Box::pin(self.let_go_of_file(watch)).await,
            _ => Ok(()),
        }
    }

    async fn let_go_of_file(&self, watch: &FileWatch) -> Result<(), Error> {
        let pools: Vec<&Pool<DB>> = self.writer.get().into_iter().chain([&self.pool]).collect();
        // The last commits are in the log, which may not have moved along. With another file in place,
        // the log could be that file's by now.
        if watch.note_loss()
            && identify(&watch.path).is_none()
            && let Some(mut conn) = pools.iter().find_map(|pool| pool.try_acquire())
        {
            let _ = in_time(DB::script(
                &mut conn,
                SqlStr::from_static("PRAGMA wal_checkpoint(TRUNCATE)"),
            ))
            .await;
            drop(conn.detach());
        }
        pools.iter().for_each(|pool| close_idle_connections(pool));
        let adopted = watch.adopt(pools.iter().any(|pool| pool.size() > 0));
        adopted.map_err(|what| Error::FileMoved { path: watch.path.clone(), what })
    }
}
