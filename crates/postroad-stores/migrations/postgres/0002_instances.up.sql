create table postroad.definitions (name text primary key, kind text not null);

-- One index and half-empty pages, so that a step's update writes no index entry.
create table postroad.instances (
    id         uuid        primary key,
    stamp      bigint      not null,
    started    timestamptz not null,
    updated    timestamptz not null,
    definition text        not null,
    kind       text        not null,
    tenant     text,
    status     text        not null,
    state      text        not null,
    progress   text        not null
) with (
    fillfactor = 50,
    autovacuum_vacuum_scale_factor = 0.05,
    autovacuum_vacuum_threshold = 10000,
    vacuum_truncate = false
);

create table postroad.finished (
    id         uuid        primary key,
    stamp      bigint      not null,
    started    timestamptz not null,
    updated    timestamptz not null,
    until      timestamptz not null,
    definition text        not null,
    kind       text        not null,
    tenant     text,
    status     text        not null,
    state      text        not null,
    progress   text        not null
) with (autovacuum_vacuum_scale_factor = 0.05);
create index finished_until on postroad.finished (until);

-- An instance's row has the end of its journal. Only a long one has pages.
create table postroad.pages (
    instance uuid   not null,
    number   bigint not null,
    entries  text   not null,
    primary key (instance, number)
) with (autovacuum_vacuum_scale_factor = 0.05);

-- A correlation stays with its instance for as long as that is remembered. A row with no instance is what a
-- step that parks a message and a step that claims the correlation both lock; it goes at `until`.
create table postroad.correlations (
    id       uuid primary key,
    instance uuid,
    until    timestamptz
) with (autovacuum_vacuum_scale_factor = 0.05);
create index correlations_instance on postroad.correlations (instance) where instance is not null;
create index correlations_until on postroad.correlations (until) where until is not null;

-- A parked message is a timer, due at its time limit. A row here fires it early.
create table postroad.parked (
    seq         bigint      primary key default nextval('postroad.seq'),
    timer       bigint      not null,
    until       timestamptz not null,
    correlation uuid        not null
);
create index parked_correlation on postroad.parked (correlation);
create index parked_until on postroad.parked (until);
