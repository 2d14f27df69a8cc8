-- Appenders lock a stream's row, which stays when its events are archived. `id` is the hash of tenant and name.
create table postroad.streams (
    id      uuid        primary key,
    version bigint      not null,
    at      timestamptz not null
) with (fillfactor = 80);

-- An event has no `position` until it has committed and been placed. `seq` and `xid` only serve to place it.
create table postroad.events (
    position  bigint,
    seq       bigint      not null default nextval('postroad.seq'),
    xid       xid8        not null default pg_current_xact_id(),
    version   bigint      not null,
    at        timestamptz not null,
    stream_id uuid        not null,
    id        uuid        not null,
    stream    text        not null,
    tenant    text,
    type      text        not null,
    marks     text,
    meta      text,
    body      text,
    bytes     bytea,
    primary key (stream_id, version)
) with (autovacuum_vacuum_scale_factor = 0.05, vacuum_truncate = false);
create unique index events_position on postroad.events (position) where position is not null;
create index events_seq on postroad.events (seq) where position is null;
create index events_xid on postroad.events (xid) where position is null;

-- The hashes of the ids that appenders chose. They stay when their events are archived.
create table postroad.event_ids (id uuid primary key);

-- The archive: one object for each run of positions, and in it one range of bytes for each stream.
create table postroad.segments (
    last     bigint      primary key,
    first    bigint      not null unique,
    began    timestamptz not null,
    bytes    bigint      not null,
    checksum uuid        not null,
    location text        not null,
    object   text        not null
);
create table postroad.extents (
    stream_id uuid   not null,
    version   bigint not null,
    segment   bigint not null,
    start     bigint not null,
    stop      bigint not null,
    checksum  uuid   not null,
    primary key (stream_id, version)
);

-- Part -1 is a reader's record, and the others are its shards' checkpoints. `state` is JSON.
create table postroad.readers (
    name    text collate "C" not null,
    part    bigint not null,
    version bigint not null,
    state   text   not null,
    primary key (name, part)
) with (fillfactor = 20, autovacuum_vacuum_scale_factor = 0, autovacuum_vacuum_threshold = 1000, vacuum_truncate = false);

-- The JSON of views, snapshots, skipped events and the errors of rebuilds. `body` is null only while it is locked.
create table postroad.documents (
    owner  text collate "C" not null,
    folder text collate "C" not null,
    tenant text collate "C" not null,
    key    text collate "C" not null,
    body   text,
    primary key (owner, folder, tenant, key)
) with (fillfactor = 70);

-- For users: the live documents of each view.
create view postroad.views as
select r.name, nullif(d.tenant, '') as tenant, d.key, d.body
from postroad.readers r
join postroad.documents d on d.owner = r.name and d.folder = 'view ' || (r.state::json ->> 'generation')
where r.part = -1;

create function postroad.head() returns bigint language sql stable as $$
    select greatest(0, (select max(position) from postroad.events), (select max(last) from postroad.segments))
$$;

-- A `seq` at or below that of every unplaced event, or null if there is none. `low` was that in the snapshot `before`.
-- So entries of the index that vacuum cannot remove yet are not walked again.
create function postroad.unplaced(before pg_snapshot, low bigint) returns bigint language plpgsql stable as $$
begin
    if before is null then
        return (select min(seq) from postroad.events where position is null);
    end if;
    return least(low, (
        select min(seq) from (
            (select seq from postroad.events where position is null and xid >= pg_snapshot_xmax(before) offset 0)
            union all
            select e.seq from pg_snapshot_xip(before) x,
                lateral (select seq from postroad.events where position is null and xid = x offset 0) e
        ) news
    ));
end $$;

-- The sequencer. It is one statement, so a caller that freezes holds no lock; and the unique index refuses a
-- position that was given twice. `mark` and `low` are for the caller's next call.
create function postroad.place(inout mark text, inout low bigint, most bigint, out head bigint, out orders bigint)
language plpgsql volatile
set plan_cache_mode = force_generic_plan set enable_seqscan = off set enable_bitmapscan = off
set enable_hashjoin = off set enable_mergejoin = off set jit = off
as $$
declare
    era text := postroad.era();
    seen pg_snapshot;
begin
    if split_part(mark, '/', 1) = era then
        seen := split_part(mark, '/', 2)::pg_snapshot;
    end if;
    select pg_current_snapshot(), postroad.unplaced(seen, low) into seen, low;
    if low is not null then
        perform pg_advisory_xact_lock(hashtext('@schema'), 3);
        -- One snapshot for the bound and the events, or an event could overtake an earlier one of its stream.
        with picked as materialized (
            select place, seq, (select postroad.head()) + row_number() over (order by seq) as position from (
                select ctid as place, seq from postroad.events
                where position is null and seq >= (select postroad.unplaced(seen, low)) order by seq limit most
            ) first
        ), placed as (
            update postroad.events e set position = picked.position from picked where e.ctid = picked.place
        )
        select pg_current_snapshot(), case when count(*) = most then max(seq) end into seen, low from picked;
    end if;
    mark := concat(era, '/', seen);
    head := postroad.head();
    orders := (select coalesce(sum(version), 0) from postroad.readers where part = -1);
end $$;

-- An advisory lock, since those who share a row's lock can keep one who wants it alone waiting for ever.
create function postroad.lock_reader(reader text, alone boolean, idle_ms bigint) returns void
language plpgsql volatile as $$
begin
    if idle_ms is not null then
        perform set_config('idle_in_transaction_session_timeout', least(idle_ms, 2147483647)::text, true);
    end if;
    if alone then
        perform set_config('lock_timeout', '2s', true);
        perform pg_advisory_xact_lock(hashtext('@schema/' || reader), 4);
    else
        perform pg_advisory_xact_lock_shared(hashtext('@schema/' || reader), 4);
    end if;
    -- It fails a transaction whose snapshot is from before a switch.
    if current_setting('transaction_isolation') <> 'read committed' then
        perform from postroad.readers where name = reader and part = -1 for share;
    end if;
end $$;

-- A rebuild's copies of the user's tables are in a schema of their own, which comes first in its search path.
create function postroad.shadow(act text, id bigint, tables text[]) returns void language plpgsql volatile as $$
declare
    shadow text := 'postroad_rebuild_' || left(md5('@schema/' || id), 24);
    lives regclass[];
    live regclass;
    copy text;
    found_ text;
    counter record;
begin
    if act = 'drop' then
        if to_regnamespace(shadow) is not null then
            execute format('drop schema %I cascade', shadow);
        end if;
        return;
    elsif act = 'enter' then
        -- Without its copy, a name would mean the live table.
        perform (shadow || '.' || name)::regclass from unnest(tables) name;
        perform set_config('search_path', shadow || ',' || current_setting('search_path'), true);
        return;
    elsif act = 'leave' then
        select string_agg(distinct c.oid::regclass::text, ', ') into found_
        from pg_locks l join pg_class c on c.oid = l.relation
        where l.pid = pg_backend_pid() and l.mode in ('RowExclusiveLock', 'AccessExclusiveLock')
          and c.relkind in ('r', 'p', 'f') and c.relpersistence <> 't'
          and c.relnamespace not in (shadow::regnamespace, 'pg_catalog'::regnamespace);
        if found_ is not null then
            raise exception 'the rebuild wrote to %, of which it has no copy: declare each table, and name it without its schema', found_;
        end if;
        return;
    end if;

    lives := array(select name::regclass from unnest(tables) with ordinality t (name, n) order by n);
    select string_agg(distinct conrelid::regclass::text, ', ') into found_ from pg_constraint
    where contype = 'f' and conparentid = 0 and confrelid = any(lives) and conrelid <> all(lives);
    if found_ is not null then
        raise exception 'a foreign key of % refers to rows that the rebuild would replace: drop it, or declare that table too', found_;
    end if;
    if act = 'create' then
        perform postroad.shadow('drop', id, tables);
        execute format('create schema %I', shadow);
    else
        for n in reverse cardinality(lives)..1 loop
            execute format('delete from %s', lives[n]);
        end loop;
    end if;
    foreach live in array lives loop
        copy := (select format('%I.%I', shadow, relname) from pg_class where oid = live);
        if act = 'create' then
            execute format('create table %s (like %s including all excluding identity)', copy, live);
            for counter in select attname from pg_attribute where attrelid = live and attidentity <> '' and not attisdropped loop
                execute format('alter table %s alter column %I set default nextval(%L)',
                               copy, counter.attname, pg_get_serial_sequence(live::text, counter.attname));
            end loop;
        else
            select string_agg(quote_ident(attname), ', ') into found_ from pg_attribute
            where attrelid = live and attnum > 0 and not attisdropped and attgenerated = '';
            execute format('insert into %s (%s) overriding system value select %2$s from %s', live, found_, copy);
        end if;
    end loop;
end $$;

-- With a unique index the view can be read while it is refreshed.
create function postroad.refresh(view regclass) returns void language plpgsql volatile as $$
begin
    execute format('refresh materialized view %s %s', (
        select 'concurrently' from pg_class c join pg_index i on i.indrelid = c.oid
        where c.oid = view and c.relispopulated and i.indisunique and i.indisvalid and i.indpred is null
          and i.indexprs is null
        limit 1
    ), view);
end $$;
