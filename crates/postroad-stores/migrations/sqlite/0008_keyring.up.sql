-- The tables of the PostgreSQL store, where they are explained.

create table postroad_keyring (
    version         integer primary key,
    made            integer not null,
    max_age_seconds integer not null,
    root            text    not null,
    wrapped         text    not null
) strict;

create table postroad_subjects (
    id       text primary key,
    version  integer references postroad_keyring,
    erasure  integer,
    erased   integer,
    verified integer,
    tenant   text,
    name     text not null,
    wrapped  text,
    hold     text,
    why      text
) strict, without rowid;
create index postroad_subjects_version on postroad_subjects (version, id) where version is not null;
create index postroad_subjects_erasure on postroad_subjects (erasure) where erasure is not null;
create index postroad_subjects_unverified on postroad_subjects (erasure) where erasure is not null and verified is null;
create index postroad_subjects_held on postroad_subjects (id) where hold is not null;

create table postroad_erasures (id integer primary key, last integer not null) strict;
insert into postroad_erasures values (1, 0);
