PRAGMA application_id = 1280592210;
PRAGMA user_version = 1;
BEGIN TRANSACTION;
CREATE TABLE claims (problem INTEGER NOT NULL, key TEXT NOT NULL, host TEXT NOT NULL,
        pid INTEGER NOT NULL, expires REAL NOT NULL, PRIMARY KEY (problem, key));
CREATE TABLE problems (id INTEGER PRIMARY KEY, program TEXT NOT NULL, target TEXT NOT NULL,
        device TEXT NOT NULL, setting TEXT NOT NULL, script TEXT NOT NULL,
        UNIQUE (program, target, device, setting));
INSERT INTO "problems" VALUES(1,'76302612a9bb6e5ad6025572fc1c4b72','cuda-sim -arch=sm_90a -sm_count=132','the simulator','','@T.prim_func
def main(x: T.Buffer((64,), "float32"), multiply: T.Buffer((64,), "float32")):
    for i0 in range(64):
        with T.block("multiply"):
            v_i0 = T.axis.spatial(64, i0)
            multiply[v_i0] = x[v_i0] * 2.0');
CREATE TABLE trials (id INTEGER PRIMARY KEY, problem INTEGER NOT NULL, space TEXT NOT NULL,
        key TEXT NOT NULL, label TEXT NOT NULL, status TEXT NOT NULL, seconds REAL,
        trace TEXT NOT NULL, message TEXT NOT NULL, UNIQUE (problem, key));
INSERT INTO "trials" VALUES(1,1,'example','a','a split','ok',0.001,'# looptir trace, format version 1
def apply_trace(sch):
    (l0,) = sch.get_loops(block="multiply")
    v1, v2, v3 = sch.sample_perfect_tile(loop=l0, n=3, max_innermost_factor=-1, decision=[4, 8, 2])
    l4, l5, l6 = sch.split(loop=l0, factors=[v1, v2, v3])','');
INSERT INTO "trials" VALUES(2,1,'example','b','another','refused',NULL,'','why');
CREATE TABLE winners (problem INTEGER PRIMARY KEY, trial INTEGER NOT NULL, seconds REAL NOT NULL,
        last_trial INTEGER NOT NULL);
INSERT INTO "winners" VALUES(1,1,0.001,2);
COMMIT;
