-- script.rs joins this file and others into the script that counts. Each algorithm is the twin of its namesake
-- in src/algorithm/, which gives the reasons. Only what is particular to Redis is explained here.
--
-- A script makes its functions anew for each run, which is most of the cost of a small batch. So the less
-- usual algorithms are made on demand, and so is all of rare/, which `rare()` returns.
--
-- A tally is a table: `level` and `time`, and a log that is the bytes `from`..`to` of `raw`.
-- Redis's clock can step back, so each `advance` treats a time in the future as now.

local pack, unpack, sub = struct.pack, struct.unpack, string.sub
local rare

-- The tallies to write back.
local changed = {}

-- Eight fields, which is as many as fit without doubling the table.
local function new_tally(level, time, raw, from, to, expiry_step)
  return {
    level = level, time = time, raw = raw, from = from, to = to, fresh = 0, expiry_step = expiry_step, oldest = false,
  }
end

local function set_log(tally, log)
  tally.raw, tally.from, tally.to, tally.expiry_step, tally.oldest = log, 1, #log, false, false
end

