//! The ordinary connection to the source: its settings, its tables, and the slot and the publication.

use std::time::Duration;

use futures_util::stream::BoxStream;
use postroad_core::{Error, Result, faults, hash};
use sqlx::postgres::PgRow;
use sqlx::{AssertSqlSafe, Connection, PgConnection};
use tokio::time::{sleep, timeout};

use crate::rows::{Column, Table};
use crate::{Capture, connecting};

/// How long the source may take to answer, and how long it waits for a capture that has frozen.
pub(crate) const PATIENCE: Duration = Duration::from_secs(90);

/// The name of the session that has a capture's turn.
pub(crate) const SESSION: &str = "postroad capture";

/// Values have the same text in a snapshot and in the log, whatever the server's defaults.
pub(crate) const FORMATS: &str =
    "set datestyle = 'ISO'; set intervalstyle = 'postgres'; set timezone = 'UTC';
    set extra_float_digits = 3; set bytea_output = 'hex'; set statement_timeout = 0; set lock_timeout = 0;
    select set_config(name, '0', false) from pg_settings where name = 'transaction_timeout'";

pub(crate) fn refused(why: impl Into<String>) -> Error {
    faults::CAPTURE_REFUSED.error(why)
}

pub(crate) fn interrupted(why: impl std::fmt::Display) -> Error {
    faults::CAPTURE_INTERRUPTED.error(format!("the source: {why}"))
}

pub(crate) fn quoted(name: &str) -> String {
    format!("\"{}\"", name.replace('"', "\"\""))
}

pub(crate) fn literal(text: &str) -> String {
    format!("E'{}'", text.replace('\\', "\\\\").replace('\'', "''"))
}

pub(crate) async fn ask<T>(call: impl Future<Output = sqlx::Result<T>>) -> Result<T> {
    let answer =
        timeout(PATIENCE, call).await.map_err(|_| interrupted(format!("no answer within {PATIENCE:?}")))?;
    answer.map_err(|error| match error.as_database_error() {
        Some(said) => match said.code().as_deref().and_then(|code| code.get(..2)) {
            Some("08" | "25" | "40" | "53" | "55" | "57" | "58") => interrupted(said.message()),
            _ => refused(format!("the source says: {}", said.message())),
        },
        None if matches!(error, sqlx::Error::Configuration(_)) => refused(format!("the source: {error}")),
        None => interrupted(error),
    })
}

fn ids(tables: &[Table]) -> Vec<i64> {
    tables.iter().map(|table| table.id.into()).collect()
}

pub(crate) struct Source {
    connection: PgConnection,
}

pub(crate) struct Slot {
    pub is_lost: bool,
    pub confirmed: u64,
    pub held: u64,
}

const END: &str = "case when pg_is_in_recovery() then pg_last_wal_replay_lsn() else pg_current_wal_lsn() end";

impl Source {
    /// `name` is that of its session.
    pub async fn connect(capture: &Capture, name: &str) -> Result<Self> {
        let connected = connecting::with(capture, |options, _| async move {
            ask(PgConnection::connect_with(&options.application_name(name))).await
        });
        let mut source = Self { connection: connected.await? };
        let idle = PATIENCE.as_millis();
        let settings = format!(
            "set row_security = off; set idle_session_timeout = {idle}; set idle_in_transaction_session_timeout = {idle}"
        );
        source.run(format!("{FORMATS}; {settings}")).await?;
        Ok(source)
    }

    /// The rows have each value as text.
    pub async fn run(&mut self, sql: String) -> Result<Vec<PgRow>> {
        ask(sqlx::raw_sql(AssertSqlSafe(sql)).fetch_all(&mut self.connection)).await
    }

    /// The same, one at a time. Each must be [asked](ask) for.
    pub fn stream(&mut self, sql: String) -> BoxStream<'_, sqlx::Result<PgRow>> {
        sqlx::raw_sql(AssertSqlSafe(sql)).fetch(&mut self.connection)
    }

    /// Fails with the setting to change. It returns the server's major version.
    pub async fn check(&mut self) -> Result<i32> {
        let sql = "select current_setting('server_version_num')::int / 10000, current_setting('wal_level'),
                          current_setting('max_wal_senders')::int, quote_ident(current_user),
                          current_setting('synchronous_standby_names') like '%*%',
                          (select bool_or(rolsuper or rolreplication and rolname = current_user or rolname = 'rds_replication')
                           from pg_roles where rolname = current_user or rolname = 'rds_replication' and pg_has_role(oid, 'member'))";
        let (version, level, senders, role, takes_any, may): (i32, String, i32, String, bool, bool) =
            ask(sqlx::query_as(sql).fetch_one(&mut self.connection)).await?;
        let restart = "on the source, and restart it";
        let mistakes = [
            (version < 15, format!("it is PostgreSQL {version}: upgrade it to 15 or later")),
            (
                level != "logical",
                format!("its wal_level is {level}: run `alter system set wal_level = logical` {restart}"),
            ),
            (
                senders == 0,
                format!("its max_wal_senders is 0: run `alter system set max_wal_senders = 10` {restart}"),
            ),
            (takes_any, "its commits could wait for the capture: name its standbys in synchronous_standby_names, in place of `*`".into()),
            (!may, format!("its role may not replicate: run `alter role {role} replication`")),
        ];
        let mistakes =
            Vec::from_iter(mistakes.into_iter().filter(|(is_made, _)| *is_made).map(|(_, mistake)| mistake));
        if mistakes.is_empty() {
            Ok(version)
        } else {
            Err(refused(format!("the source is not set up for capture: {}", mistakes.join("; "))))
        }
    }

    pub async fn system(&mut self) -> Result<String> {
        let sql = "select system_identifier || '/' || current_database() from pg_control_system()";
        ask(sqlx::query_scalar(sql).fetch_one(&mut self.connection)).await
    }

    /// The end of its log.
    pub async fn end(&mut self) -> Result<u64> {
        let sql = AssertSqlSafe(format!("select ({END} - '0/0')::bigint"));
        ask(sqlx::query_scalar::<_, i64>(sql).fetch_one(&mut self.connection)).await.map(|end| end as u64)
    }

    /// A table that can be captured, as it is now.
    pub async fn table(&mut self, name: &str) -> Result<Table> {
        // The log has the identity of the table that is named, and the old values of the partition that is changed.
        let sql = "select c.oid::bigint, n.nspname::text, c.relname::text, (
                select why from pg_class p, lateral (select case
                    when to_regprocedure(format('%I.unplaced(pg_snapshot, bigint)', n.nspname)) is not null
                        then 'it is in a schema of Postroad''s own'
                    when p.relkind not in ('r', 'p') then format('%s is not a table', p.oid::regclass)
                    when p.relpersistence <> 'p' then format('it is not logged: run `alter table %s set logged`', p.oid::regclass)
                    when p.relreplident = 'f' and exists (
                        select from pg_attribute where attrelid = p.oid and attgenerated = 'v' and not attisdropped
                    ) then 'its updates would fail, since its identity is full and has a virtual column: use its primary key'
                    when p.relreplident <> 'f' and not exists (
                        select from pg_index i where i.indrelid = p.oid and i.indimmediate
                        and (i.indisreplident or i.indisprimary and p.relreplident = 'd')
                    ) then format('its updates and deletes would fail, since it has no replica identity: give it a primary key, '
                                  'or run `alter table %s replica identity full`', p.oid::regclass)
                    when p.relreplident <> c.relreplident
                        then format('its partition %s has another replica identity: give them the same', p.oid::regclass)
                end) w (why)
                where (p.oid = c.oid or p.oid in (select relid from pg_partition_tree(c.oid) where isleaf)) and why is not null
                order by p.oid <> c.oid limit 1
            ) from pg_class c join pg_namespace n on n.oid = c.relnamespace where c.oid = to_regclass($1)";
        let found: Option<(i64, String, String, Option<String>)> =
            ask(sqlx::query_as(sql).bind(name).fetch_optional(&mut self.connection)).await?;
        match found {
            None => Err(refused(format!("the source has no table {name:?}: name it as SCHEMA.TABLE"))),
            Some((.., Some(why))) => Err(refused(format!("cannot capture {name:?}: {why}"))),
            Some((id, schema, table, None)) => {
                Ok(Table::new(id as u32, &schema, &table, self.columns(id as u32).await?))
            }
        }
    }

    /// Waits until other sessions see what a transaction has committed, which the log can tell before that.
    pub async fn await_commit(&mut self, transaction: u32) -> Result<()> {
        let sql = format!(
            "select from pg_locks where transactionid = '{transaction}' and mode = 'ExclusiveLock' and granted"
        );
        self.until_none(sql, "a commit in the log is not yet visible").await
    }

    async fn until_none(&mut self, sql: String, why: &str) -> Result<()> {
        for _ in 0..100 {
            if self.run(sql.clone()).await?.is_empty() {
                return Ok(());
            }
            sleep(Duration::from_millis(50)).await;
        }
        Err(interrupted(why))
    }

    /// Those that the log has.
    pub async fn columns(&mut self, table: u32) -> Result<Vec<Column>> {
        let sql = "select a.attname::text, a.atttypid::bigint, exists (
                       select from pg_index i where i.indrelid = c.oid and a.attnum = any(i.indkey[:i.indnkeyatts - 1])
                       and case c.relreplident when 'i' then i.indisreplident else i.indisprimary and i.indimmediate end)
                   from pg_attribute a join pg_class c on c.oid = a.attrelid
                   where c.oid = $1::oid and a.attnum > 0 and not a.attisdropped
                     and (a.attgenerated = '' or a.attgenerated = 's' and current_setting('server_version_num')::int >= 180000)
                   order by a.attnum";
        let rows: Vec<(String, i64, bool)> =
            ask(sqlx::query_as(sql).bind(i64::from(table)).fetch_all(&mut self.connection)).await?;
        Ok(rows.into_iter().map(|(name, kind, is_key)| Column { name, kind: kind as u32, is_key }).collect())
    }

    /// Keeps every other process from the slot for as long as this connection lasts, unless one has it.
    pub async fn lock(&mut self, slot: &str) -> Result<bool> {
        ask(sqlx::query_scalar("select pg_try_advisory_lock($1)")
            .bind(hash(&[slot]))
            .fetch_one(&mut self.connection))
        .await
    }

    pub async fn slot(&mut self, slot: &str) -> Result<Option<Slot>> {
        let sql = AssertSqlSafe(format!(
            "select coalesce(wal_status = 'lost' or to_jsonb(s) ->> 'invalidation_reason' is not null, true),
                    coalesce(confirmed_flush_lsn - '0/0', 0)::bigint, greatest({END} - restart_lsn, 0)::bigint
             from pg_replication_slots s where slot_name = $1"
        ));
        let found: Option<(bool, i64, i64)> =
            ask(sqlx::query_as(sql).bind(slot).fetch_optional(&mut self.connection)).await?;
        Ok(found.map(|(is_lost, confirmed, held)| Slot {
            is_lost,
            confirmed: confirmed as u64,
            held: held as u64,
        }))
    }

    /// Ends the sessions that an earlier run has left, on the slot and in its snapshot. Only the holder of the lock may.
    pub async fn free_slot(&mut self, slot: &str) -> Result<()> {
        let sql = format!(
            "select pg_terminate_backend(pid) from (
                 select active_pid from pg_replication_slots where slot_name = '{slot}' and active
                 union select pid from pg_stat_activity where application_name = '{slot}'
             ) sessions (pid)"
        );
        self.until_none(sql, &format!("another session keeps the slot {slot}")).await
    }

    pub async fn drop_slot(&mut self, slot: &str) -> Result<()> {
        self.free_slot(slot).await?;
        let sql = "select pg_drop_replication_slot(slot_name) from pg_replication_slots where slot_name = $1";
        ask(sqlx::query(sql).bind(slot).execute(&mut self.connection)).await.map(drop)
    }

    pub async fn check_room(&mut self) -> Result<()> {
        let sql =
            "select current_setting('max_replication_slots')::bigint, count(*) from pg_replication_slots";
        let (most, used): (i64, i64) = ask(sqlx::query_as(sql).fetch_one(&mut self.connection)).await?;
        if used < most {
            return Ok(());
        }
        Err(refused(format!(
            "the source has no free replication slot: drop one, or run `alter system set max_replication_slots = {}` and restart it",
            most + 4
        )))
    }

    /// The ids of the publication's tables, if it is there and has every kind of change.
    pub async fn published(&mut self, publication: &str) -> Result<Option<Vec<u32>>> {
        let sql = "select array(select prrelid::bigint from pg_publication_rel where prpubid = p.oid) from pg_publication p
                   where pubname = $1 and pubinsert and pubupdate and pubdelete and pubtruncate and pubviaroot
                     and coalesce(to_jsonb(p) ->> 'pubgencols', 's') = 's'";
        let found: Option<Vec<i64>> =
            ask(sqlx::query_scalar(sql).bind(publication).fetch_optional(&mut self.connection)).await?;
        Ok(found.map(|ids| ids.into_iter().map(|id| id as u32).collect()))
    }

    /// A table of the publication that is neither among these nor named in `without`.
    pub async fn left_out(
        &mut self,
        publication: &str,
        tables: &[Table],
        without: &[String],
    ) -> Result<Option<String>> {
        let sql = "select prrelid::regclass::text from pg_publication_rel r join pg_publication p on p.oid = r.prpubid
                   where pubname = $1 and prrelid::bigint <> all($2)
                     and not exists (select from unnest($3) as name where to_regclass(name) = prrelid)
                   order by 1 limit 1";
        let query = sqlx::query_scalar(sql).bind(publication).bind(ids(tables)).bind(without);
        ask(query.fetch_optional(&mut self.connection)).await
    }

    pub async fn check_readable(&mut self, tables: &[Table]) -> Result<()> {
        let sql = "select format('grant select on %s to %I', string_agg(id::oid::regclass::text, ', '), current_user)
                   from unnest($1) as id where not has_any_column_privilege(id::oid, 'select') having count(*) > 0";
        let grant: Option<String> =
            ask(sqlx::query_scalar(sql).bind(ids(tables)).fetch_optional(&mut self.connection)).await?;
        grant.map_or(Ok(()), |grant| Err(refused(format!("its role may not read a snapshot: run `{grant}`"))))
    }

    /// Makes the publication have just these tables.
    pub async fn publish(&mut self, publication: &str, tables: &[Table], version: i32) -> Result<()> {
        // Without them, it would refuse updates to a table whose identity has one.
        let generated = if version >= 18 { ", publish_generated_columns = stored" } else { "" };
        let list = Vec::from_iter(tables.iter().map(|table| format!("only {}", table.sql))).join(", ");
        let sql = match self.published(publication).await? {
            Some(ids) if ids.len() == tables.len() && tables.iter().all(|table| ids.contains(&table.id)) => {
                return Ok(());
            }
            Some(_) => format!("alter publication {publication} set table {list}"),
            None => format!(
                "drop publication if exists {publication}; create publication {publication} for table {list} \
                 with (publish_via_partition_root{generated})"
            ),
        };
        self.run(sql.clone()).await.map(drop).map_err(|error| match error.is(faults::CAPTURE_REFUSED) {
            true => refused(format!("{}: as the tables' owner, run `{sql}`", error.message())),
            false => error,
        })
    }

    pub async fn drop_publication(&mut self, publication: &str) -> Result<()> {
        self.run(format!("drop publication if exists {publication}")).await.map(drop)
    }
}
