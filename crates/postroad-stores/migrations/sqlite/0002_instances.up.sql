-- The tables of the PostgreSQL store, where they are explained.

create table postroad_definitions (name text primary key, kind text not null) strict;

create table postroad_instances (
    id         text    primary key,
    stamp      integer not null,
    started    integer not null,
    updated    integer not null,
    definition text    not null,
    kind       text    not null,
    tenant     text,
    status     text    not null,
    state      text    not null,
    progress   text    not null
) strict;

create table postroad_finished (
    id         text    primary key,
    stamp      integer not null,
    started    integer not null,
    updated    integer not null,
    until      integer not null,
    definition text    not null,
    kind       text    not null,
    tenant     text,
    status     text    not null,
    state      text    not null,
    progress   text    not null
) strict;
create index postroad_finished_until on postroad_finished (until);

create table postroad_pages (
    instance text    not null,
    number   integer not null,
    entries  text    not null,
    primary key (instance, number)
) strict;

create table postroad_correlations (id text primary key, instance text, until integer) strict, without rowid;
create index postroad_correlations_instance on postroad_correlations (instance) where instance is not null;
create index postroad_correlations_until on postroad_correlations (until) where until is not null;

create table postroad_parked (
    seq         integer primary key,
    timer       integer not null,
    until       integer not null,
    correlation text    not null
) strict;
create index postroad_parked_correlation on postroad_parked (correlation);
create index postroad_parked_until on postroad_parked (until);
