! Registered arrays in Fortran, as they are replaced, freed and misused.
program arrays
    use, intrinsic :: iso_c_binding, only: c_int64_t
    use mpi_f08
    use hetrun
    implicit none
    real, target :: few(2) = 1, more(4) = 1, other(7) = 200, total(1)
    double precision, target :: wide(1)
    type(hetrun_runtime) :: runtime
    type(hetrun_array) :: array, second
    type(hetrun_sum) :: job
    integer(c_int64_t) :: outside
    integer :: status, ranks

    call MPI_Init()
    call MPI_Comm_size(MPI_COMM_WORLD, ranks)
    call hetrun_open(runtime, status, ['devices=cpu'])
    job%source = 'void scatter(const real *item, Sums sums) { add(sums, 0, W * item[0]); add(sums, 5, 1); }'
    call job%set_parameter('W', 0.5)
    call job%set_result(total)
    call hetrun_register(array, few, HETRUN_SPREAD)
    call job%set_input(array)
    call expect(2)

    call hetrun_register(array, more, HETRUN_SPREAD)
    call expect(4)

    ! The second array takes the entry that the first has left.
    call hetrun_unregister(array)
    call hetrun_register(second, other)
    call hetrun_unregister(array)
    call refused('not registered any more')
    call hetrun_register(array, few, HETRUN_SPREAD)
    call job%set_input(array)
    call expect(2)

    call job%set_input(second)
    job%place = HETRUN_SPREAD
    call refused('another place')
    call job%set_input(more)
    call expect(4)
    call job%set_result(wide)
    call refused('reals of one kind')

    call hetrun_close(runtime)
    call MPI_Finalize()
    print '(a)', 'ok'

contains

    ! Each rank has passed so many ones.
    subroutine expect(items)
        integer, intent(in) :: items
        call hetrun_run(runtime, job, status, outside)
        if (status /= HETRUN_OK) error stop hetrun_error_message()
        if (nint(2 * total(1)) /= items * ranks .or. outside /= items * ranks) error stop 'WRONG'
    end subroutine

    subroutine refused(cause)
        character(*), intent(in) :: cause
        call hetrun_run(runtime, job, status)
        if (status /= HETRUN_BAD_INPUT .or. index(hetrun_error_message(), cause) == 0) error stop cause
    end subroutine
end program
