//! What C gives a source at run time: settings, arrays to look up, a cut-off and periods.

use hetrun::{Error, Real, Sum};

use crate::pointers::{count, read_named, values};
use crate::sum::hetrun_sum;

impl hetrun_sum {
    pub(crate) fn has_run_time_values(&self) -> bool {
        !(self.settings.is_null() && self.arrays.is_null() && self.periods.is_null())
            || self.cutoff != 0.0
            || self.period_count != 0
            || self.dimensions != 0
    }

    /// # Safety
    ///
    /// Its pointers are null, or valid for what its fields say.
    pub(crate) unsafe fn with_run_time_values<'a, T: Real>(
        &self,
        mut sum: Sum<'a, T, T>,
    ) -> Result<Sum<'a, T, T>, Error> {
        // SAFETY: as the caller promises.
        let (settings, arrays, periods) = unsafe {
            (
                read_named(self.settings, |setting| setting.name)?,
                read_named(self.arrays, |array| array.name)?,
                values("the sum's list of periods", self.periods.cast(), self.period_count, 1)?,
            )
        };
        if periods.is_empty() && !self.periods.is_null() {
            return Err(Error::input("the sum has periods, but its period_count is 0"));
        }
        for (name, setting) in settings {
            sum = sum.set(name, setting.value);
        }
        for (name, array) in arrays {
            let columns = if array.columns == 0 { 1 } else { array.columns };
            // SAFETY: as the caller promises.
            let reals =
                unsafe { values(&format!("array {name}"), array.values, array.rows, columns) }?;
            sum = sum.array(name, reals, columns as usize);
        }
        sum = if self.cutoff != 0.0 { sum.cutoff(self.cutoff) } else { sum };
        sum = count("dimensions", self.dimensions)?.into_iter().fold(sum, Sum::dimensions);
        Ok(sum.periodic(periods))
    }
}
