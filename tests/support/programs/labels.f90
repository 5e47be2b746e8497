! The parts of the Fortran module that the example leaves out, with `use mpi`.

module terms
    use hetrun
    implicit none
contains
    recursive subroutine add(chunk)
        type(hetrun_chunk), intent(inout) :: chunk
        integer, pointer :: values(:, :)
        integer(8), pointer :: least(:), own(:, :)
        integer(8) :: i
        call chunk%get_input(values)
        call chunk%get_sums(least)
        call chunk%get_item_outputs(own)
        do i = chunk%first_item, chunk%last_item
            own(:, i) = [i, 10_8 * values(1, i)]
            least(1) = min(least(1), own(2, i))
        end do
    end subroutine

    recursive subroutine mistyped(chunk)
        type(hetrun_chunk), intent(inout) :: chunk
        real, pointer :: sums(:)
        call chunk%get_sums(sums)
        sums = 1
    end subroutine

    recursive subroutine misread(chunk)
        type(hetrun_chunk), intent(inout) :: chunk
        real, pointer :: values(:, :)
        call chunk%get_input(values)
    end subroutine
end module

program labels
    use, intrinsic :: iso_c_binding, only: c_int, c_long
    use mpi
    use hetrun
    use terms
    implicit none
    integer, target :: values(6) = [4, 9, -3, 7, 0, 2]
    integer(8), target :: least(1) = 99, own(2, 6), too_few(2, 5)
    type(hetrun_runtime) :: runtime
    type(hetrun_sum) :: job
    integer :: rank, status, unit
    integer(8), allocatable, target :: many(:)
    integer(c_long) :: limit(2), pages
    integer(c_int), parameter :: address_space = 9
    interface
        integer(c_int) function getpagesize() bind(c)
            import :: c_int
        end function
        subroutine getrlimit(resource, limit) bind(c)
            import :: c_int, c_long
            integer(c_int), value :: resource
            integer(c_long), intent(out) :: limit(2)
        end subroutine
        subroutine setrlimit(resource, limit) bind(c)
            import :: c_int, c_long
            integer(c_int), value :: resource
            integer(c_long), intent(in) :: limit(2)
        end subroutine
    end interface

    call MPI_Init(status)
    call MPI_Comm_rank(MPI_COMM_WORLD, rank, status)
    call hetrun_open(runtime, MPI_COMM_WORLD, status, [character(20) :: 'devices=cpu', 'checkpoint=saved'])
    call job%set_input(values)
    call job%set_item_results(own)

    ! Rank 1 may map 4 MB more than it has, since its stack may grow inside MPI.
    allocate(many(10000000))
    call job%set_result(many)
    call getrlimit(address_space, limit)
    open(newunit=unit, file='/proc/self/statm', action='read')
    read(unit, *) pages
    close(unit)
    if (rank == 1) call setrlimit(address_space, [pages * getpagesize() + 2**22, limit(2)])
    call hetrun_run(runtime, job, add, status)
    call setrlimit(address_space, limit)
    if (status /= HETRUN_BAD_INPUT .or. index(hetrun_error_message(), 'ulimit -v') == 0) error stop 'the limit passed'

    call job%set_result(least)
    call job%set_state(values)
    job%reduction = HETRUN_MIN
    job%to_root = .true.
    job%name = 'labels'
    call hetrun_run(runtime, job, add, status)
    if (status /= HETRUN_OK .or. least(1) /= merge(-30, 99, rank == 0)) error stop 'the minimum is wrong'
    if (any(own(1, :) /= [1, 2, 3, 4, 5, 6]) .or. any(own(2, :) /= 10 * values)) error stop 'the labels are wrong'
    if (hetrun_warning(runtime, 1) /= '') error stop 'there is a warning'

    call hetrun_run(runtime, job, mistyped, status)
    if (status /= HETRUN_FAILED .or. index(hetrun_warning(runtime, 1), 'returned -1') == 0) error stop 'a wrong type passed'
    call hetrun_run(runtime, job, misread, status)
    if (status /= HETRUN_FAILED) error stop 'a wrong type of input passed'
    call job%set_input(values(:3))
    job%items = 6
    call hetrun_run(runtime, job, add, status)
    if (status /= HETRUN_BAD_INPUT) error stop 'too many items passed'
    call job%set_input(values)
    call job%set_item_results(too_few)
    call hetrun_run(runtime, job, add, status)
    if (status /= HETRUN_BAD_INPUT .or. index(hetrun_error_message(), 'item_results') == 0) error stop 'too few passed'
    call job%set_item_results(own)
    call job%set_input(values(::2))
    call hetrun_run(runtime, job, add, status)
    if (status /= HETRUN_BAD_INPUT) error stop 'an array with gaps passed'
    call hetrun_close(runtime)
    call MPI_Finalize(status)
    print '(a)', 'ok'
end program
